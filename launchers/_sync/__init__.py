"""Records a job's code, and sends it to the nodes."""
