import pytest

from turnkeep.testing import ScriptedResponses


@pytest.fixture
def endpoint():
    with ScriptedResponses() as running:
        yield running
    assert running.refusals == []
