"""What runs a turn. Start at `turn.py`."""
