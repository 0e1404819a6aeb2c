"""Agents, sessions, and the one async engine that runs their turns."""
