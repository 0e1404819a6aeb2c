"""The terminal app. It drives the public API, and draws settings from UI elements alone."""
