"""The terminal app. It uses turnkeep's public API, and draws settings from UI elements alone."""
