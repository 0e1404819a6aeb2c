"""Native messages and their blocks."""
