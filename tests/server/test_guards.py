"""What a client may not do, and what it is never told."""

import re
import socket

import pytest
from support import wait_until

from turnkeep import Agent, ConfigError, Tool
from turnkeep.server import create_app
from turnkeep.server.routes import ROUTES
from turnkeep.testing import tool_use

KEYS = {"category", "message", "retryable", "status", "provider_request_id"}


def refused(response):
    (error,) = response.json().values()
    assert error.keys() == KEYS
    assert error["status"] == response.status_code
    return response.status_code


def test_each_route_needs_credentials(serve):
    site = serve(authenticate=lambda request: None)

    for route in ROUTES:
        assert refused(site.request(route.method, re.sub("{.*?}", "a", route.path))) == 401


@pytest.mark.parametrize("owner", [True, False, "", 7])
def test_an_authenticate_that_gives_no_name_lets_nobody_in(serve, owner):
    assert refused(serve(authenticate=lambda request: owner).get("/sessions")) == 500


def test_another_owners_session_looks_like_a_missing_one(serve, endpoint):
    endpoint.reply(tool_use("locate", id="c")).reply("Bob's own.")
    site = serve({"tools": [Tool(name="locate")]})
    site.follow(request_id := site.submit("Private"))
    site.headers["x-user"] = "bob"

    for route in (each for each in ROUTES if "{id}" in each.path and each.status != 202):
        body = {"text": "x"} if "steer" in route.path else {"result": "x"}
        taken, missing = (
            site.request(route.method, route.path.format(id=id, call_id="c"), json=body)
            for route in [route._replace(path=route.path.replace(":path", ""))]
            for id in "az"
        )
        assert (taken.status_code, taken.text) == (missing.status_code, missing.text)
    assert site.get("/sessions").json() == []
    assert site.ask("Mine")[-1]["reply"]["text"] == "Bob's own."
    assert site.get(f"/sessions/a/events?request_id={request_id}").status_code == 204
    site.headers["x-user"] = "ann"
    assert site.shown()["status"] == "waiting"


def test_a_client_sets_only_what_the_program_allows(serve, endpoint, tmp_path):
    endpoint.reply("Short.")
    site = serve(client_may_set=["max_tokens"])
    (file := tmp_path / "notes.txt").write_text("Private.")

    for fields in [
        *({name: "x"} for name in ("model", "system", "owner")),
        *({"settings": {name: "x"}} for name in ("model", "instructions", "context")),
        *({"attachments": [{"url": url}]} for url in (str(file), file.as_uri(), endpoint.url)),
        {"prompt": [{"type": "document", "source": {"type": "file", "file_id": "file_1"}}]},
    ]:
        assert refused(site.post("/sessions/a/turns", json={"prompt": "Hi", **fields})) == 400
    assert site.get("/sessions").json() == []
    site.ask("Hi", settings={"max_tokens": 77})

    assert [body["max_tokens"] for body in endpoint.bodies] == [77]


def test_no_other_origin_is_served_unless_it_is_named(serve):
    site = serve(origins=["https://app.example"], work=False)

    def post(origin):
        return site.post("/sessions/a/turns", content='{"prompt": "x"}', headers={"origin": origin})

    assert refused(post("https://other.example")) == refused(post("null")) == 403
    assert site.get("/sessions").json() == []
    assert post(site.url).status_code == 202
    assert post("https://app.example").headers["access-control-allow-origin"].endswith("example")


BAD_BODIES = [
    *(b"", b"{", b"[]", b"null", b"\xff\xfe", b'{"prompt": NaN}', b'{"prompt": " "}'),
    *(b"[" * depth + b"]" * depth for depth in (200, 100_000)),
    b'{"id": "a", "threadId": "a", "runId": "r", "messages": [7]}',
    b'{"id": "a", "messages": [{"id": "m", "role": "system", "parts": []}]}',
    b'{"id": "a\\u0000", "messages": [{"id": "m", "role": "assistant", "parts": []}]}',
]


def test_bad_input_is_refused_in_one_shape(serve):
    site = serve()

    for path in ("/sessions/a/turns", "/vercel", "/ag-ui"):
        assert {refused(site.post(path, content=body)) for body in BAD_BODIES} == {400}
    for query in ("limit=0", "limit=x", "limit=²", "status=odd", "after=%00"):
        assert refused(site.get(f"/sessions?{query}")) == 400
    assert refused(site.get(f"/sessions/{'x' * 129}")) == 400
    assert refused(site.get("/nowhere")) == 404
    assert refused(site.put("/vercel")) == 405


def test_a_body_past_the_limit_is_refused_before_it_is_sent(serve):
    site = serve(max_body_bytes=1000)

    with socket.create_connection(("127.0.0.1", site.base_url.port)) as connection:
        connection.sendall(
            b"POST /vercel HTTP/1.1\r\nhost: x\r\nx-user: ann\r\ncontent-length: 1001\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert refused(site.post("/vercel", content=iter([b" " * 600] * 2))) == 413


def test_one_owner_cannot_take_every_stream_or_queue_without_end(serve):
    site = serve({"max_queued": 1}, max_streams=2, work=False)
    site.submit("Hi")

    with site.listen("/sessions/a/events") as _:
        assert refused(site.get("/sessions/a/events")) == 429
        assert site.get("/vercel/a/stream", headers={"x-user": "bob"}).status_code == 204

    wait_until(lambda: site.get("/vercel/b/stream").status_code == 204)
    assert refused(site.post("/sessions/a/turns", json={"prompt": "More"})) == 429


@pytest.mark.parametrize("where", ["authenticate", "prepare", "hook", "endpoint"])
def test_a_failure_shows_its_cause_to_the_log_alone(serve, endpoint, caplog, where):
    cause = "cannot open /srv/private/notes"

    async def fail(*_):
        raise RuntimeError(cause)

    class Hook:
        async def wrap_request(self, request, context, proceed):
            await fail()

    if where == "endpoint":
        endpoint.fail(500, "api_error", cause).fail(401, "authentication_error", cause)
    site = serve(
        {"hooks": [Hook()] if where == "hook" else [], "max_retries": 1},
        **({where: fail} if where in ("authenticate", "prepare") else {}),
    )

    if where == "authenticate":
        response = site.get("/sessions")
        assert refused(response) == 500
        told = response.text
    else:
        told = site.ask("Hi")
        assert told[-1].keys() == {"type", *KEYS}

    assert "/srv" not in str(told)
    assert cause in caplog.text


def test_the_endpoints_address_stays_on_the_server(serve, endpoint):
    endpoint.reply("Hello.")
    site = serve()

    assert "127.0.0.1" not in str([site.ask("Hi"), site.shown(), site.get("/sessions").text])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"authenticate": None}, "authenticate is a function"),
        ({"agent": Agent()}, "name="),
        ({"origins": ["*"]}, "origins is a list"),
        ({"origins": "https://example.com"}, "origins is a list"),
        ({"client_may_set": ["modle"]}, "'modle'"),
        ({"concurrency": 0}, "whole numbers"),
    ],
)
def test_a_wrong_setup_is_refused_at_once(options, words):
    with pytest.raises(ConfigError, match=words):
        create_app(**{"agent": Agent(name="a"), "authenticate": str, **options})
