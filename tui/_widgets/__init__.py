"""Parts of the run screen. They take values and know nothing of the run folder's writer."""
