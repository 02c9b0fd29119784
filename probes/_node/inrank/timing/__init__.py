"""Where a rank's time goes, and how long its steps take."""
