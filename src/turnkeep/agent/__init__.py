"""The facade: what programs hold and call. Each sync method has an async twin."""
