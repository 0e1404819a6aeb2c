"""The SDK's real cloud clients, with fake credentials, against each cloud's routes on loopback."""

import base64
import io
import json
import logging
import os
import random
import struct
import zlib
from urllib.parse import unquote

import google.auth
import google.oauth2.credentials
import pytest
from PIL import Image
from support import get_weather, types_in

from anthropic_plugins.endpoints import clouds
from turnkeep import Agent, ConfigError, ProtocolError, ProviderError, Tool
from turnkeep.testing import Raw, Script, check_request, stream_events, thinking, tool_use

KEY = "fake-cloud-key"
MODELS = {
    "bedrock": "us.anthropic.claude-sonnet-5-6",
    "bedrock-mantle": "anthropic.claude-sonnet-5-6",
    "vertex": "claude-sonnet-5-6",
    "foundry": "claude-sonnet-5-6",
}


def aws_frame(payload, **headers):
    named = b"".join(
        struct.pack(
            f"!B{len(name) + 1}sBH{len(value)}s",
            *(len(name) + 1, f":{name.replace('_', '-')}".encode(), 7, len(value), value.encode()),
        )
        for name, value in headers.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack("!II", 16 + len(named) + len(body), len(named))
    message = prelude + struct.pack("!I", zlib.crc32(prelude)) + named + body
    return message + struct.pack("!I", zlib.crc32(message))


def aws_frames(script):
    chunks = (
        {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}
        for event in stream_events(script.message("claude"), script.cut)
    )
    return [aws_frame(chunk, message_type="event", event_type="chunk") for chunk in chunks]


def aws_stream(frames):
    kind = "application/vnd.amazon.eventstream"
    return Raw(b"".join(frames), content_type=kind, headers={"x-amzn-requestid": "aws-1"})


class Cloud:
    """One queue of replies, served on whichever route the cloud uses."""

    def __init__(self, endpoint):
        self.replies, self.requests = [], []
        endpoint.checks, endpoint.responder = False, self.answer
        endpoint.routes = {"/model/": self.answer, "/v1/projects/": self.answer}

    def answer(self, request):
        self.requests.append(request)
        if isinstance(reply := self.replies.pop(0), Raw):
            return reply
        if request.path.endswith("response-stream"):
            return aws_stream(aws_frames(reply))
        message = reply.message("claude")
        return Raw.events(stream_events(message)) if request.body.get("stream") else Raw(message)


@pytest.fixture
def cloud(endpoint):
    return Cloud(endpoint)


@pytest.fixture
def on(make_session):
    place = {"cloud_region": "us-east-1", "cloud_project": "acme", "api_key": KEY}
    return lambda name, **more: make_session(profile=name, **{"model": MODELS[name]} | place | more)


@pytest.fixture
def machine_credentials(monkeypatch):
    """Returns the token that each cloud's library would send. The SDK caches AWS's by region."""
    region = f"xx-{os.urandom(4).hex()}"
    monkeypatch.setenv("AWS_REGION", region)
    monkeypatch.setenv("CLOUD_ML_REGION", region)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAFAKE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "fake-secret")
    monkeypatch.setenv("AWS_SESSION_TOKEN", token := f"fake-token-{region}")
    static = google.oauth2.credentials.Credentials(token)
    monkeypatch.setattr(static, "refresh", lambda _: None)
    monkeypatch.setattr(google.auth, "default", lambda **_: (static, "acme"))
    return token


def trust(monkeypatch, name, endpoint):
    monkeypatch.setenv(f"ANTHROPIC_{name.upper().replace('-', '_')}_BASE_URL", endpoint.url)


@pytest.mark.parametrize("name", MODELS)
def test_tool_turn_keeps_its_signed_thinking(cloud, endpoint, on, name, streaming):
    call = tool_use("get_weather", {"city": "Zürich"})
    cloud.replies += Script([thinking("Look.", "signed"), call]), Script(["Mild."])

    reply = on(name, tools=[get_weather], streaming=streaming).send("Weather?")

    assert (reply.text, reply.usage.output_tokens) == ("Mild.", 10)
    assert reply.usage.cost > 0
    assert cloud.requests[1].body["messages"][1]["content"][0] == thinking("Look.", "signed")
    assert "18 °C in Zürich" in json.dumps(cloud.requests[1].body, ensure_ascii=False)
    assert not [each for each in endpoint.other_requests if each.path.startswith("/v1/models")]


VERTEX = "/v1/projects/acme/locations/us-east-1/publishers/anthropic/models/claude-sonnet-5-6"


@pytest.mark.parametrize(
    ("name", "path", "header", "betas_in_body"),
    [
        ("bedrock", f"/model/{MODELS['bedrock']}/invoke-with-response-stream", "Bearer ", True),
        ("bedrock-mantle", "/v1/messages", "Bearer ", False),
        ("vertex", f"{VERTEX}:streamRawPredict", "Bearer ", False),
        ("foundry", "/v1/messages", "", False),
    ],
)
def test_request_has_the_clouds_own_form(cloud, on, monkeypatch, name, path, header, betas_in_body):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Ambient: 1\nAuthorization: Bearer other")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-for-the-official-host")
    cloud.replies.append(Script(["Hello"]))

    on(name, betas=["some-2026-01-01"], anthropic_version="2030-01-01").send("Hi")

    [request] = cloud.requests
    headers, body = request.headers, request.body
    assert unquote(request.path) == path
    assert headers["authorization" if header else "x-api-key"] == header + KEY
    assert "other" not in str(headers) and "x-ambient" not in headers and "sk-" not in str(headers)
    betas = body["anthropic_beta"] if betas_in_body else [headers["anthropic-beta"]]
    assert betas == ["some-2026-01-01"]
    assert (body.get("anthropic_version") or headers["anthropic-version"]) == "2030-01-01"


def test_bedrock_is_sent_cache_marks_only_on_blocks(cloud, on):
    cloud.replies.append(Script(["Hello"]))

    on("bedrock").send("Hi")

    assert "cache_control" not in cloud.requests[0].body
    assert "cache_control" in cloud.requests[0].body["messages"][0]["content"][-1]


@pytest.mark.parametrize(
    ("model", "version"),
    [("haiku-4-5-20251001-v1:0", "bedrock-2023-05-31"), ("opus-4-7", "2026-10-21")],
)
def test_bedrock_gets_the_version_that_covers_the_model(cloud, on, model, version):
    cloud.replies.append(Script(["Hello"]))

    on("bedrock").send("Hi", model=f"us.anthropic.claude-{model}")

    assert cloud.requests[0].body["anthropic_version"] == version


def test_claudes_thinking_goes_on_to_a_cloud(endpoint, make_session, on):
    endpoint.reply(thinking("Hm."), "Hello").reply("Again")
    make_session().send("Hi")

    on("foundry").send("More")

    assert "thinking" in types_in(endpoint.bodies[1])


def test_throttling_inside_bedrocks_stream_is_retried(cloud, on):
    kind = {"message_type": "exception", "exception_type": "throttlingException"}
    throttled = aws_stream([aws_frame({"message": "Slow down"}, **kind)])
    cloud.replies += throttled, Script(["Hello"]), throttled
    session = on("bedrock")

    assert session.send("Hi").text == "Hello"
    with pytest.raises(ProviderError, match="Slow down") as caught:
        session.send("More", max_retries=0)
    assert caught.value.category == "rate_limit"


@pytest.mark.parametrize("last", [b"", b"\x00\x00\x00\x20" + b"damaged" * 9])
def test_bedrock_stream_that_is_cut_or_damaged_is_no_answer(cloud, on, last):
    cloud.replies.append(aws_stream([*aws_frames(Script(["The total is"]))[:-1], last]))
    session = on("bedrock", max_retries=0)

    with pytest.raises(ProtocolError):
        session.send("Add up")
    assert session.native_messages == []


def test_bedrock_counts_tokens_in_its_own_spelling(cloud, on):
    cloud.replies.append(Raw({"inputTokens": 4242}))

    assert int(on("bedrock").count_tokens("Hi")) == 4242


def test_vertex_error_in_a_list_gives_its_message(cloud, on):
    cloud.replies.append(Raw([{"error": {"code": 403, "message": "Enable the API"}}], 403))

    with pytest.raises(ProviderError, match=r"\(permission\): Enable the API"):
        on("vertex").send("Hi")


@pytest.mark.parametrize("name", ["bedrock", "bedrock-mantle", "vertex"])
def test_machines_credentials_go_only_to_a_host_named_for_them_and_are_redacted(
    cloud, endpoint, on, machine_credentials, monkeypatch, caplog, name
):
    caplog.set_level(logging.DEBUG, "anthropic")
    session = on(name, api_key=None, cloud_region=None)
    with pytest.raises(ConfigError, match="not sent there"):
        session.send("Hi")
    assert cloud.requests == []

    trust(monkeypatch, name, endpoint)
    echo = Raw({"message": f"Bad {machine_credentials}"}, 403, headers={"x": machine_credentials})
    cloud.replies.append(echo)
    with pytest.raises(ProviderError, match=r"Bad \[redacted\]"):
        session.send("Hi")

    headers = cloud.requests[0].headers
    if name == "vertex":
        assert headers["authorization"] == f"Bearer {machine_credentials}"
    else:
        assert headers["authorization"].startswith("AWS4-HMAC-SHA256 Credential=AKIAFAKE/")
        assert headers["x-amz-security-token"] == machine_credentials
    assert machine_credentials not in caplog.text


@pytest.mark.parametrize("name", ["bedrock", "vertex"])
def test_machine_with_no_credentials_gets_a_plain_error(cloud, endpoint, on, monkeypatch, name):
    trust(monkeypatch, name, endpoint)

    with pytest.raises(ProviderError, match="Log in, or set api_key") as caught:
        on(name, api_key=None, cloud_region="xx-none-1").send("Hi")
    assert caught.value.category == "authentication"


def test_clouds_own_key_variable_follows_the_same_rule(cloud, endpoint, on, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_FOUNDRY_API_KEY", KEY)
    with pytest.raises(ConfigError, match="no key"):
        on("foundry", api_key=None).send("Hi")

    trust(monkeypatch, "foundry", endpoint)
    cloud.replies.append(Script(["Hello"]))
    on("foundry", api_key=None).send("Hi")

    assert [request.headers["x-api-key"] for request in cloud.requests] == [KEY]


def test_missing_extra_says_how_to_install_it(on, monkeypatch):
    monkeypatch.setattr(clouds, "find_spec", lambda _: None)

    with pytest.raises(ConfigError, match=r'pip install ".\[bedrock\]"'):
        on("bedrock").send("Hi")


# These only work the settings out. No request is made.


@pytest.mark.parametrize(
    ("name", "region", "base_url"),
    [
        ("bedrock", "eu-west-1", "https://bedrock-runtime.eu-west-1.amazonaws.com"),
        ("bedrock-mantle", "us-east-1", "https://bedrock-mantle.us-east-1.api.aws/anthropic"),
        ("vertex", "us-east5", "https://us-east5-aiplatform.googleapis.com"),
        ("vertex", "global", "https://aiplatform.googleapis.com"),
        ("vertex", "eu", "https://aiplatform.eu.rep.googleapis.com"),
    ],
)
def test_region_and_address_follow_from_each_other(monkeypatch, name, region, base_url):
    monkeypatch.setenv("AWS_REGION", "ap-south-1")

    assert Agent(profile=name, cloud_region=region).config["base_url"] == base_url
    assert Agent(base_url=base_url).config["cloud_region"] == region


def test_key_for_the_official_host_does_not_follow_a_switch_to_a_cloud(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-from-the-environment")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    session = Agent(api_key="sk-from-the-agent").session()
    session.configure(profile="bedrock")

    assert Agent(profile="bedrock").config["api_key"] is None
    assert session.config["api_key"] is None
    with pytest.raises(ConfigError, match="Set base_url beside it"):
        Agent(api_key="sk-from-the-agent").derive(profile="bedrock")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"profile": "bedrock"}, "cloud_region. Set it, or AWS_REGION"),
        ({"profile": "foundry"}, "needs a base_url"),
        ({"profile": "bedrock", "cloud_region": "example.org/"}, "Bad value for cloud_region"),
        ({"profile": "vertex", "cloud_region": "global"}, "needs cloud_project"),
    ],
)
def test_missing_or_bad_setting_is_named(settings, words):
    with pytest.raises(ConfigError, match=words):
        Agent(**settings).session().check_ready()


def betas_of(request):
    return request.body.get("anthropic_beta") or request.headers.get("anthropic-beta", "").split(
        ","
    )


def assert_accepted(cloud, name, model=None):
    for request in cloud.requests:
        body = {key: value for key, value in request.body.items() if "anthropic_" not in key}
        check_request(
            body | {"model": model or MODELS[name]}, betas=betas_of(request), profile=name
        )


def now() -> str:
    return "noon"


@pytest.mark.parametrize("name", MODELS)
def test_tool_added_in_mid_session_is_deferred_and_named(cloud, on, name):
    cloud.replies += [Script(["Ok"])] * 2

    on(name, tools=[get_weather]).send("One")
    on(name, tools=[get_weather, now]).send("Two")

    assert_accepted(cloud, name)
    last = cloud.requests[1]
    assert betas_of(last) == ["mid-conversation-tool-changes-2026-07-01"]
    assert [tool.get("defer_loading") for tool in last.body["tools"]] == [None, True]
    assert last.body["messages"][-1]["content"][0]["tool"]["name"] == "now"


@pytest.mark.parametrize("first", [[], [Tool(now, description="Old")]], ids=["none", "redefined"])
def test_change_that_a_name_cannot_say_replaces_the_tools(cloud, on, first):
    cloud.replies += [Script(["Ok"])] * 2

    on("bedrock", tools=first).send("One")
    on("bedrock", tools=[Tool(now, description="New")]).send("Two")

    assert_accepted(cloud, "bedrock")
    assert [tool["description"] for tool in cloud.requests[1].body["tools"]] == ["New"]


def test_invalid_beta_flag_is_recovered_from(cloud, on):
    cloud.replies += (
        Script(["Ok"]),
        Raw({"message": "invalid beta flag"}, status=400),
        Script(["Ok"]),
    )

    on("bedrock", tools=[get_weather]).send("One")
    on("bedrock", tools=[get_weather, now]).send("Two")

    assert betas_of(cloud.requests[-1]) == [""]


@pytest.mark.parametrize(
    ("name", "model", "enforces"),
    [
        ("bedrock", "us.anthropic.claude-sonnet-4-6", True),
        ("bedrock", "us.anthropic.claude-opus-4-7", False),
        ("bedrock-mantle", "anthropic.claude-haiku-4-5", False),
        ("vertex", "claude-sonnet-5-6", True),
    ],
)
def test_schemas_are_enforced_only_where_the_cloud_can(cloud, on, name, model, enforces):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    cloud.replies.append(Script(['{"n": 1}' if enforces else tool_use("final_answer", {"n": 1})]))

    reply = on(name, model=model, tools=[Tool(get_weather, strict=True)]).send("Hi", output=schema)

    assert reply.output == {"n": 1}
    assert ("strict" in cloud.requests[0].body["tools"][0]) == enforces
    assert_accepted(cloud, name, model)


def test_refusal_by_aws_is_given_in_its_words(cloud, on):
    cloud.replies.append(Raw({"Message": "User: x is not authorized"}, status=403))

    with pytest.raises(ProviderError, match="x is not authorized"):
        on("bedrock").send("Hi")


@pytest.mark.parametrize("resource", ["inference-profile/us.", "foundation-model/"])
def test_arn_counts_as_the_model_within_it(cloud, on, resource):
    arn = f"arn:aws:bedrock:us-east-1:123456789012:{resource}anthropic.claude-sonnet-4-6"
    cloud.replies.append(Script(["Ok"]))

    session = on("bedrock", model=arn, anthropic_reasoning_effort="low", max_cost=1.0)

    assert session.send("Hi").usage.cost > 0
    assert cloud.requests[0].body["output_config"] == {"effort": "low"}
    assert session.native_messages[-1]["_metadata"]["context_window"] == 1_000_000


@pytest.mark.parametrize(
    ("name", "limit", "platform"),
    [("bedrock", 32_000, "aws.bedrock"), ("vertex", 128_000, "gcp.vertex_ai")],
)
def test_default_max_tokens_and_platform_are_the_cloud_s(cloud, on, name, limit, platform):
    cloud.replies.append(Script(["Ok"]))

    origin = on(name).send("Hi").messages[-1]["metadata"]["origin"]

    assert (cloud.requests[0].body["max_tokens"], origin["platform"]) == (limit, platform)


def test_vertex_costs_a_tenth_more_in_a_region(cloud, on):
    cloud.replies += [Script(["Ok"], usage={"input_tokens": 1000, "output_tokens": 10})] * 2

    costs = [on("vertex", cloud_region=each).send("Hi").usage.cost for each in ("global", "eu")]

    assert costs[1] == pytest.approx(1.1 * costs[0])


def test_image_over_the_cloud_s_limit_is_shrunk_on_the_wire_alone(cloud, on):
    noise = Image.frombytes("RGB", (1265, 1265), random.Random(0).randbytes(3 * 1265**2))
    noise.save(file := io.BytesIO(), "PNG", compress_level=0)
    cloud.replies.append(Script(["Ok"]))
    session = on("bedrock")

    events = list(session.stream("Look", attachments=[file.getvalue()]))

    assert_accepted(cloud, "bedrock")
    assert types_in(cloud.requests[0].body) == ["image", "text", "text"]
    assert any("5 MB" in each.text for each in events if each.type == "notice")
    assert session.assets.list()[0]["size"] == file.tell()
