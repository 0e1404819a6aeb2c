"""The pytest plugin, found by entry point."""

from collections.abc import Iterator

import pytest

from turnkeep.testing.endpoint import ScriptedEndpoint

pytest.register_assert_rewrite("turnkeep.testing.contract")


@pytest.fixture
def scripted_endpoint() -> Iterator[ScriptedEndpoint]:
    """A running ScriptedEndpoint. `Agent(**scripted_endpoint.config)` talks to it."""
    with ScriptedEndpoint() as endpoint:
        yield endpoint
