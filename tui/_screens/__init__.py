"""The full screen's views and dialogs."""
