"""The conversation on screen. Only what is in view is drawn, so its length costs nothing."""
