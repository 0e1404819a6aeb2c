"""The input of `turnkeep map`. All of it is checked before the first request."""
