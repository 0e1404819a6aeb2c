"""Durable sessions: a tree of immutable entries, and a head for each session."""
