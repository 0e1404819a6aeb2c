"""Plumbing with nothing in it that is particular to turnkeep."""
