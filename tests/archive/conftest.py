"""Archives are written from, and read into, each engine of the store."""

from store.conftest import agent, query, store, talk  # noqa: F401
