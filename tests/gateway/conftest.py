from contextlib import ExitStack

import pytest
from gateway.rig import UPSTREAM_KEY, Upstream, running

from turnkeep.gateway.settings import KEY_VARIABLE, UPSTREAM_KEY_VARIABLE


@pytest.fixture(autouse=True)
def no_ambient_keys(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.delenv(UPSTREAM_KEY_VARIABLE, raising=False)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """An upstream with a strict and a tolerant gateway, which keep no state between tests."""
    with ExitStack() as stack:
        upstream = stack.enter_context(Upstream())
        flags = {"upstream": upstream.url, "upstream_key": UPSTREAM_KEY}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TURNKEEP_HOME", str(tmp_path_factory.mktemp("home")))
            gateways = [stack.enter_context(running(**flags, tolerate=t)) for t in (False, True)]
        yield upstream, *gateways


@pytest.fixture
def upstream(shared):
    shared[0].reset()
    return shared[0]


@pytest.fixture
def gateway(shared, upstream):
    return shared[1]


@pytest.fixture
def tolerant(shared, upstream):
    return shared[2]


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda **flags: stack.enter_context(running(**flags))


@pytest.fixture
def configure(home):
    def write(text):
        home.mkdir(exist_ok=True)
        (home / "config.toml").write_text(text, "utf-8", newline="")

    return write
