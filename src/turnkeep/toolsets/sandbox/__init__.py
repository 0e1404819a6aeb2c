"""Running a command under bubblewrap, where it reaches only the workspace."""
