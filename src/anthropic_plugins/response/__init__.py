"""From a response's events to one native message."""
