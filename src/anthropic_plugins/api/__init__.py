"""The API's routes beside Messages."""
