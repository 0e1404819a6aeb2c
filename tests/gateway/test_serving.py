"""Keys, limits, connections and the list of models."""

import itertools
import socket
import threading
import time

import httpx2
import pytest
from gateway.rig import (
    DONE,
    DROP,
    HOLD,
    KEY,
    PATIENCE,
    UPSTREAM_KEY,
    Script,
    Upstream,
    delta,
    finish,
    request,
    user,
)

from turnkeep.gateway import exchange


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": f"Bearer {KEY}"}, 200),
        ({"authorization": f"bearer {KEY}", "x-api-key": "placeholder"}, 200),
        ({"x-api-key": KEY}, 200),
        ({}, 401),
        ({"x-api-key": KEY[:-1]}, 401),
        ({"authorization": f"Basic {KEY}"}, 401),
        ({"x-api-key": "é".encode()}, 401),
        ({"x-api-key": UPSTREAM_KEY}, 401),
    ],
)
def test_client_key_is_always_needed(gateway, upstream, headers, status):
    sent = httpx2.Request(
        "POST",
        f"{gateway.url}/v1/messages",
        json=request(),
        headers={"anthropic-version": "2026-10-21", **headers},
    )

    assert gateway.http.send(sent).status_code == status
    assert len(upstream.bodies) == (status == 200)


def test_only_health_is_open(gateway):
    def status(path):
        return gateway.http.get(path, headers={"x-api-key": ""}).status_code

    assert [status(path) for path in ("/health", "/v1/models", "/metrics")] == [200, 401, 401]
    assert gateway.http.get("/v1/v1/models").json()["error"]["type"] == "not_found_error"
    assert gateway.http.get("/v1/messages").status_code == 405


def test_keys_and_cookies_do_not_cross_the_gateway(gateway, start, upstream):
    upstream.answer({"choices": [finish()["choices"][0]]}, **{"set-cookie": "a=b", "x-own": "1"})

    response = gateway.post()
    gateway.message(False)
    start(upstream=upstream.url).message(False)

    keys = [headers.get("authorization") for _, headers, _ in upstream.heads]
    assert keys == [f"Bearer {UPSTREAM_KEY}"] * 2 + [None]
    assert not any(KEY in str(headers) or "cookie" in headers for _, headers, _ in upstream.heads)
    assert not {"set-cookie", "x-own"} & set(response.headers)


@pytest.mark.parametrize(
    "script",
    [Script([], before_headers=HOLD), Script([HOLD]), Script([delta(content="So"), HOLD])],
    ids=["before headers", "before the first token", "in the middle"],
)
def test_client_that_hangs_up_closes_the_upstream_request(gateway, upstream, streaming, script):
    upstream.scripts.append(script)

    with gateway.open_socket(request(stream=streaming)):
        assert upstream.asked.wait(PATIENCE)

    assert upstream.hung_up.wait(PATIENCE)


def endless(sent, ended):
    try:
        for _ in itertools.count():
            sent.append(64 * 1024)
            yield delta(content="x" * sent[-1])
    finally:
        ended.set()


def test_slow_reader_holds_the_upstream_back(gateway, upstream):
    sent = []
    upstream.scripts.append(Script(endless(sent, threading.Event())))

    with gateway.open_socket(request(stream=True)) as connection:
        seen = -1
        while seen != len(sent) or not sent:  # Until the upstream can write no more.
            seen = len(sent)
            time.sleep(0.3)
        assert sum(sent) < 100 * 2**20  # The kernel's own buffers hold up to tens of MiB.

        while len(sent) == seen:
            assert connection.recv(2**20)


def test_reader_that_has_stopped_for_good_loses_its_place(start, upstream, monkeypatch):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.05)
    gateway, ended = start(upstream=upstream.url, timeout=1), threading.Event()
    upstream.scripts.append(lambda _: Script(endless([], ended)))

    with gateway.open_socket(request(stream=True)):
        assert ended.wait(PATIENCE)


def test_quiet_stream_gets_pings(gateway, upstream, monkeypatch):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.05)
    pinged = threading.Event()
    upstream.stream(pinged, finish())

    with gateway.listen() as events:
        assert [next(events)["type"], next(events)["type"]] == ["message_start", "ping"]
        pinged.set()
        assert list(events)[-1]["type"] == "message_stop"


def test_silent_upstream_is_a_timeout(start, upstream):
    gateway = start(upstream=upstream.url, timeout=0.2)
    upstream.stream(before_headers=HOLD)

    response = gateway.post()

    assert (response.status_code, response.json()["error"]["type"]) == (504, "timeout_error")


def test_timeout_counts_silence_and_not_the_length_of_a_stream(start, upstream):
    def drip():
        for _ in range(14):
            time.sleep(0.05)
            yield delta(content="a")
        yield HOLD

    upstream.scripts.append(Script(drip()))

    events = start(upstream=upstream.url, timeout=0.5).events()

    assert "".join(event.get("delta", {}).get("text", "") for event in events) == "a" * 14
    assert events[-1]["error"]["type"] == "timeout_error"


def test_refusal_whose_body_never_comes_keeps_its_status(start, upstream):
    upstream.stream(HOLD, status=429)

    assert start(upstream=upstream.url, timeout=0.5).post().status_code == 429


def test_upstream_that_is_down_is_named_without_its_address(start):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        response = start(upstream=f"http://127.0.0.1:{reserved.getsockname()[1]}/v1").post()

    assert response.status_code == 500
    assert "cannot be reached" in response.text and "127.0.0.1" not in response.text


def test_only_a_kept_connection_that_was_closed_is_tried_again(start, upstream):
    gateway = start(upstream=upstream.url)
    upstream.stream(before_headers=DROP)
    assert (gateway.post().status_code, len(upstream.bodies)) == (500, 1)

    upstream.answer(finish())
    upstream.stream(before_headers=DROP)
    assert [gateway.post().status_code for _ in range(2)] == [200, 200]

    first, stale, fresh = (address for _, _, address in upstream.heads[1:])
    assert first == stale != fresh


def test_request_past_the_limit_is_told_to_retry(start, upstream):
    gateway, go_on = start(upstream=upstream.url, max_requests=1), threading.Event()
    upstream.stream(go_on, finish(), DONE)

    with gateway.listen() as events:
        refused = gateway.post()
        assert gateway.http.get("/health").status_code == 200
        go_on.set()
        assert list(events)[-1]["type"] == "message_stop"

    assert (refused.status_code, refused.headers["retry-after"]) == (529, "1")
    while (status := gateway.post().status_code) == 529:
        pass  # The place is given up just after the last byte.
    assert status == 200


def test_body_past_the_limit_is_refused_declared_or_not(start, upstream):
    gateway = start(upstream=upstream.url, max_body_mib=1)

    with gateway.open_socket(b"", **{"content-length": 2**40}) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    chunked = gateway.http.post("/v1/messages", content=iter([b" " * 2**19] * 3))

    assert (chunked.status_code, chunked.json()["error"]["type"]) == (413, "request_too_large")
    assert gateway.post(messages=[user("x" * 1_000_000)]).status_code == 200


def test_models_are_listed_in_anthropics_shape_page_by_page(gateway, upstream):
    listing = {"data": [{"id": f"org/m{n}", "created": 60, "max_model_len": 99} for n in range(5)]}
    upstream.pages["/v1/models"] = listing

    models = list(gateway.sdk.models.list(limit=2))

    assert [model.id for model in models] == [f"org/m{n}" for n in range(5)]
    assert (models[0].type, models[0].max_input_tokens) == ("model", 99)
    assert models[0].created_at.timestamp() == 60
    assert gateway.sdk.models.retrieve("org/m3") == models[3]
    assert gateway.http.get("/v1/models/other").status_code == 404


def test_aliases_route_to_their_upstream_with_its_key_and_dialect(configure, start, upstream):
    with Upstream() as second:
        configure(f"""
            [gateway.upstreams]
            local = "{upstream.url}"
            [gateway.upstreams.hosted]
            url = "{second.url}"
            key = "{UPSTREAM_KEY}"
            max_tokens_field = "max_completion_tokens"
            [gateway.models]
            big = {{ upstream = "hosted", model = "org/big" }}
            "small-*" = {{ upstream = "local", model = "tiny", context_window = 100 }}
        """)
        gateway = start()
        upstream.stream(finish())
        upstream.stream(finish() | {"usage": {"prompt_tokens": 100}})

        assert gateway.message(False, model="big").model == "big"
        assert gateway.message(False, model="small-1").model == "small-1"
        assert gateway.refusal(model="small-1").startswith("prompt is too long")
        assert "Did you mean 'big'" in gateway.post(model="bigg").text
        assert [model.id for model in gateway.sdk.models.list()] == ["big"]

    assert [(b["model"], b["max_completion_tokens"]) for b in second.bodies] == [("org/big", 256)]
    assert second.heads[0][1]["authorization"] == f"Bearer {UPSTREAM_KEY}"
    assert (upstream.bodies[0]["model"], upstream.heads[0][1]["authorization"]) == ("tiny", None)


def test_alias_that_renames_nothing_does_not_make_every_name_a_model(configure, start, upstream):
    configure('[gateway.models]\nqwen3 = { upstream = "default" }')
    gateway = start(upstream=upstream.url)
    upstream.pages["/v1/models"] = {"data": []}

    assert gateway.http.get("/v1/models/qwen3").status_code == 200
    assert gateway.http.get("/v1/models/other").status_code == 404


def test_upstream_is_reached_through_its_proxy(configure, start, upstream):
    with Upstream() as proxy:
        address = proxy.url.removesuffix("/v1")
        configure(f'[gateway.upstreams.far]\nurl = "{upstream.url}"\nproxy = "{address}"')

        assert start().post().status_code == 200

    assert (proxy.heads[0][0], upstream.heads) == (f"{upstream.url}/chat/completions", [])
