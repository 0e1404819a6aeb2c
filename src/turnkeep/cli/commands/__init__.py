"""One module for each subcommand, which it exports as `command`. They are found by name."""
