"""The SDK's real profiles and workload identity, against a token endpoint on loopback."""

import asyncio
import json
import logging
import threading
import time
import traceback

import pytest

from turnkeep import ConfigError, ProviderError, ProviderRequestCancelled
from turnkeep.testing import Raw, Script

IDENTITY = "eyJ-fake-identity-token"


@pytest.fixture
def grants(endpoint):
    """The bodies that the token endpoint got. It gives out `fake-token-1`, `fake-token-2`..."""
    seen = []

    def issue(request):
        seen.append(request.body)
        token = {"access_token": f"fake-token-{len(seen)}", "expires_in": 3600}
        return Raw(token | {"refresh_token": f"fake-refresh-{len(seen)}"})

    endpoint.routes["/v1/oauth/token"] = issue
    return seen


@pytest.fixture
def workload(endpoint, tmp_path, monkeypatch):
    (file := tmp_path / "identity").write_text(IDENTITY)
    monkeypatch.setenv("ANTHROPIC_IDENTITY_TOKEN_FILE", str(file))
    monkeypatch.setenv("ANTHROPIC_FEDERATION_RULE_ID", "rule")
    monkeypatch.setenv("ANTHROPIC_ORGANIZATION_ID", "organization")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", endpoint.url)


@pytest.fixture
def save_profile(tmp_path):
    def save(base_url, expires_in):
        config = {"authentication": {"type": "user_oauth", "client_id": "client"}}
        tokens = {"access_token": "fake-token-0", "refresh_token": "fake-refresh-0"}
        for folder, content in {
            "configs": config | {"base_url": base_url, "workspace_id": "wrkspc_1"},
            "credentials": tokens | {"expires_at": int(time.time() + expires_in)},
        }.items():
            (path := tmp_path / "anthropic" / folder).mkdir(0o700, parents=True)
            (path / "default.json").touch(0o600)
            (path / "default.json").write_text(json.dumps(content))
        return path / "default.json"

    return save


@pytest.fixture
def session(make_session):
    return make_session(auth_mode="oauth", api_key=None)


def sent(endpoint):
    return [request.headers.get("authorization") for request in endpoint.requests]


def test_workload_identity_is_exchanged_once_and_adds_its_beta(workload, grants, endpoint, session):
    endpoint.reply("One").reply("Two")

    session.send("Hi")
    session.send("More", betas=["other-2026-01-01"])

    assert [grant["assertion"] for grant in grants] == [IDENTITY]
    assert sent(endpoint) == ["Bearer fake-token-1"] * 2
    assert endpoint.requests[1].headers["anthropic-beta"] == "other-2026-01-01,oauth-2025-04-20"


@pytest.mark.parametrize(("expires_in", "token"), [(3600, "fake-token-0"), (-1, "fake-token-1")])
def test_profile_is_refreshed_only_once_expired(
    save_profile, grants, endpoint, session, expires_in, token
):
    saved = save_profile(endpoint.url, expires_in)
    endpoint.reply("Hello")

    session.send("Hi")

    assert sent(endpoint) == [f"Bearer {token}"]
    assert endpoint.requests[0].headers["anthropic-workspace-id"] == "wrkspc_1"
    assert json.loads(saved.read_text())["access_token"] == token


def test_401_gets_one_retry_with_a_new_token_even_with_retries_off(
    workload, grants, endpoint, session
):
    endpoint.fail(401, "authentication_error").reply("Hello")
    assert session.send("Hi", max_retries=0).text == "Hello"
    assert sent(endpoint) == ["Bearer fake-token-1", "Bearer fake-token-2"]

    endpoint.responder = lambda _: Raw.error(401, "authentication_error", "No")
    with pytest.raises(ProviderError, match="authentication"):
        session.send("More")
    assert len(endpoint.requests) == 4


async def test_revoked_token_is_renewed_once_for_all_who_held_it(
    save_profile, grants, endpoint, make_agent
):
    save_profile(endpoint.url, 3600)
    endpoint.responder = lambda request: (
        Raw.error(401, "authentication_error", "Revoked")
        if request.headers["authorization"] == "Bearer fake-token-0"
        else Script(["Hello"])
    )
    agent = make_agent(auth_mode="oauth", api_key=None)

    await asyncio.gather(*(agent.session().asend("Hi") for _ in range(8)))

    assert [grant["refresh_token"] for grant in grants] == ["fake-refresh-0"]


@pytest.mark.parametrize(
    ("mode", "key", "expected"),
    [
        ("auto", "sk-fake-key", "Bearer sk-fake-key"),
        ("auto", None, "Bearer fake-token-1"),
        ("oauth", "sk-fake-key", "Bearer fake-token-1"),
        ("api", None, None),
    ],
)
def test_mode_decides_the_credential(workload, grants, endpoint, make_session, mode, key, expected):
    endpoint.reply("Hello")

    make_session(auth_mode=mode, api_key=key).send("Hi")

    assert sent(endpoint) == [expected]


@pytest.mark.parametrize("source", ["profile", "workload"])
def test_token_for_one_endpoint_never_goes_to_another(
    source, request, save_profile, grants, endpoint, make_session, monkeypatch
):
    with type(endpoint)() as home:
        if source == "profile":
            save_profile(home.url, 3600)
        else:
            request.getfixturevalue("workload")
            monkeypatch.setenv("ANTHROPIC_BASE_URL", home.url)
        endpoint.reply("Hello")

        with pytest.raises(ConfigError, match="is not sent to"):
            make_session(auth_mode="oauth", api_key=None).send("Hi")
        make_session(auth_mode="auto", api_key=None).send("Hi")

    everything = [*endpoint.requests, *endpoint.other_requests]
    assert [each for each in everything if "authorization" in each.headers] == []
    assert (grants, home.other_requests) == ([], [])


def test_bare_token_in_the_environment_is_no_source(endpoint, session, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", endpoint.url)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "fake-subscription-token")

    with pytest.raises(ConfigError, match=r"no credential .* ANTHROPIC_PROFILE"):
        session.send("Hi")
    assert endpoint.requests == endpoint.other_requests == []


def test_profile_that_does_not_exist_is_named(session, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_PROFILE", "wrok")

    with pytest.raises(ConfigError, match="wrok"):
        session.send("Hi")


@pytest.mark.parametrize("echoed", ["fake-token-1", IDENTITY])
def test_echoed_token_is_in_no_error_log_or_file(
    workload, grants, endpoint, session, caplog, tmp_path, echoed
):
    caplog.set_level(logging.DEBUG)
    if echoed == IDENTITY:
        refusal = {"error": "invalid_grant", "error_description": f"Bad: {echoed}"}
        endpoint.routes["/v1/oauth/token"] = lambda _: Raw(refusal, 400)
    endpoint.fail(403, "permission_error", f"Bad: {echoed}", x_echo=echoed)

    with pytest.raises(ProviderError, match=r"Bad: \[redacted\]") as caught:
        session.send("Hi")

    report = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    ours = [frame for frame in report.stack if frame.filename != __file__]
    assert echoed not in str([frame.locals for frame in ours]) + caplog.text
    assert caught.value.__context__ is None
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "identity"]
    assert not any(echoed.encode() in path.read_bytes() for path in files)


def test_cancel_does_not_wait_for_a_slow_token_endpoint(workload, endpoint, session):
    asked, released = threading.Event(), threading.Event()
    endpoint.routes["/v1/oauth/token"] = lambda _: Raw([asked.set(), released.wait(100)], 400)

    try:
        with session.stream("Hi") as stream, pytest.raises(ProviderRequestCancelled):
            assert asked.wait(60)
            stream.cancel()
            list(stream)
    finally:
        released.set()
