"""From history to a request, and sending it."""
