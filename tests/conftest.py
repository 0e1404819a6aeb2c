import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings
from support import ROOT, live_setting

from turnkeep import Agent

if sys.dont_write_bytecode:
    # Then each process that a test starts would compile the SDK anew, for three seconds.
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(ROOT / ".pytest_cache/bytecode")

# A shell's background job ignores Ctrl-C, and so would each process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

gc.set_threshold(50_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """What is imported is no garbage, and each search through it takes a third of a second."""
    gc.freeze()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test sees the user's keys, proxies, config or sessions."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OPENAI_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TURNKEEP_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def endpoint(scripted_endpoint):
    """Fails the test if a request broke a rule. A test that expects that clears `refusals`."""
    scripted_endpoint.cautious = True
    yield scripted_endpoint
    assert scripted_endpoint.refusals == []


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "sessions.db")


@pytest.fixture
def make_agent(endpoint, store):
    """Each call stands for another process: a new agent on the same endpoint and store."""
    made = []

    def make(**options):
        made.append(Agent(**{"store": store, **endpoint.config, **options}))
        return made[-1]

    yield make
    for agent in made:
        agent.close()


@pytest.fixture
def make_session(make_agent):
    return lambda **options: make_agent(**options).session("test")


@pytest.fixture
def session(make_session):
    return make_session()


@pytest.fixture(params=[True, False], ids=["streamed", "ordinary"])
def streaming(request):
    return request.param


@pytest.fixture(params=["ollama", "llama-server"])
def live(request):
    """Settings for a real server that runs the scripted model of .ci/servers."""
    variable = f"TURNKEEP_TEST_{request.param.upper().replace('-', '_')}"
    url = live_setting(variable, f"a real {request.param}")
    return {"base_url": url, "profile": request.param, "model": "scripted"}


@pytest.fixture
def postgres():
    """The URL of an empty schema."""
    url = live_setting("TURNKEEP_TEST_POSTGRES", "a PostgreSQL server")
    import psycopg

    schema = f"test_{os.urandom(6).hex()}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        options = f"options=-csearch_path%3D{schema}"
        # PgBouncer takes no options, but a role finds the schema that has its name.
        if is_pooled := os.environ.get("TURNKEEP_TEST_POOLED"):
            connection.execute(f"CREATE ROLE {schema} SUPERUSER LOGIN PASSWORD '{schema[::-1]}'")
            options = f"user={schema}&password={schema[::-1]}"
        yield f"{url}{'&' if '?' in url else '?'}{options}&application_name={schema}"
        connection.execute(f"DROP SCHEMA {schema} CASCADE")
        if is_pooled:
            connection.execute(f"DROP ROLE {schema}")


@pytest.fixture(params=["sqlite", "postgres"])
def either_store(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres")
    return str(tmp_path / "sessions.db")
