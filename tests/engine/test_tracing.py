"""Spans, as the real OpenTelemetry SDK exports them."""

import json
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from support import get_weather

from turnkeep import ConfigError, ProviderError, ProviderRequestCancelled
from turnkeep.testing import thinking, tool_use

USAGE = {"input_tokens": 100, "output_tokens": 20, "cache_read_input_tokens": 900}
CHAT = "chat claude-sonnet-5-6"


@pytest.fixture
def spans(monkeypatch):
    """Gives the finished spans, oldest first. The global provider can be set only once."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


@pytest.fixture
def weather_turn(endpoint):
    call = tool_use("get_weather", {"city": "Rome"}, id="toolu_1")
    endpoint.reply(thinking("Ponder."), call, usage=USAGE).reply("Warm.", usage=USAGE)


def everything_in(spans):
    return "".join(span.to_json() for span in spans)


@pytest.mark.usefixtures("weather_turn")
@pytest.mark.parametrize("way", ["send", "asend", "stream"])
async def test_a_turn_is_one_tree_under_the_callers_span(spans, make_session, way):
    def get_weather(city: str) -> str:
        """Current weather in a city."""
        with trace.get_tracer("tool").start_as_current_span("look up"):
            return "18 °C"

    session = make_session(tools=[get_weather], telemetry=True)

    with trace.get_tracer("caller").start_as_current_span("handle"):
        started = getattr(session, way)("Weather?")
        await started if way == "asend" else list(started) if way == "stream" else None

    names = {span.context.span_id: span.name for span in spans()}
    assert [(span.name, span.parent and names[span.parent.span_id]) for span in spans()] == [
        (CHAT, "invoke_agent"),
        ("look up", "execute_tool get_weather"),
        ("execute_tool get_weather", "invoke_agent"),
        (CHAT, "invoke_agent"),
        ("invoke_agent", "handle"),
        ("handle", None),
    ]


@pytest.mark.usefixtures("weather_turn")
def test_attributes_follow_the_conventions(spans, make_session):
    session = make_session(tools=[get_weather], telemetry=True, telemetry_content=True)

    reply = session.send("Weather?", request_id="r1")

    request, tool, _, turn = (dict(span.attributes) for span in spans())
    assert (
        request.items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "anthropic",
            "gen_ai.conversation.id": "test",
            "gen_ai.response.model": "claude-sonnet-5-6",
            "gen_ai.response.finish_reasons": ("tool_use",),
            "gen_ai.usage.input_tokens": 1000,
            "gen_ai.usage.cache_read.input_tokens": 900,
            "server.address": "127.0.0.1",
            "turnkeep.provider_request_id": "req_1",
        }.items()
    )
    assert (tool["gen_ai.tool.name"], tool["gen_ai.tool.call.id"]) == ("get_weather", "toolu_1")
    assert (turn["gen_ai.usage.output_tokens"], turn["turnkeep.request_id"]) == (40, "r1")
    assert turn["turnkeep.cost"] == reply.usage.cost > 0
    assert spans()[0].kind is trace.SpanKind.CLIENT
    used = {key for span in spans() for key in span.attributes if key.startswith("gen_ai.")}
    assert used <= {name for name in vars(gen_ai_attributes).values() if isinstance(name, str)}


def test_no_content_leaves_unless_asked_not_even_in_errors(spans, endpoint, make_session):
    def fail(word: str) -> str:
        """Fails."""
        raise KeyError(word)

    endpoint.reply(thinking("private"), "private", tool_use("fail", {"word": "private"}))
    endpoint.fail(403, "permission_error", "You said private")

    with pytest.raises(ProviderError):
        make_session(system="private", tools=[fail], telemetry=True).send("private")

    assert "private" not in everything_in(spans())
    failures = [(s.status.is_ok, s.attributes.get("error.type")) for s in spans()]
    assert failures == [(True, None), (False, "KeyError"), *[(False, "permission")] * 2]
    assert spans()[2].attributes["http.response.status_code"] == 403
    assert spans()[3].attributes["gen_ai.usage.output_tokens"] == 5


@pytest.mark.usefixtures("weather_turn")
def test_content_is_what_is_new_and_holds_no_key(spans, endpoint, make_session):
    key = endpoint.config["api_key"]
    options = {"system": "Be brief.", "telemetry": True, "telemetry_content": True}

    make_session(tools=[get_weather], **options).send(f"Is {key} my key?")

    first, tool, second, _ = (span.attributes for span in spans())
    assert json.loads(first["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Is [redacted] my key?"}]}
    ]
    assert json.loads(first["gen_ai.system_instructions"])[0]["content"] == "Be brief."
    [said] = json.loads(first["gen_ai.output.messages"])
    assert [part["type"] for part in said["parts"]] == ["reasoning", "tool_call"]
    assert tool["gen_ai.tool.call.arguments"] == '{"city":"Rome"}'
    assert tool["gen_ai.tool.call.result"] == "18 °C in Rome"
    result = {"type": "tool_call_response", "id": "toolu_1", "response": "18 °C in Rome"}
    assert json.loads(second["gen_ai.input.messages"]) == [{"role": "tool", "parts": [result]}]
    assert key not in everything_in(spans())


@pytest.mark.parametrize("value", [{1, 2}, "half \ud83d", [{"type": "text", "text": "Block."}]])
def test_tracing_never_changes_a_tools_result(spans, endpoint, make_agent, value):
    def give() -> object:
        """Gives a value."""
        return value

    results = []
    for is_on in (False, True):
        endpoint.reply(tool_use("give")).reply("Done.")
        agent = make_agent(tools=[give], telemetry=is_on, telemetry_content=is_on)
        results.append(agent.session().send("Go.").messages[2]["content"])

    assert results[0] == results[1]
    assert len(spans()) == 4


def test_a_request_for_a_summary_has_a_span_of_its_own(spans, endpoint, make_session):
    endpoint.reply("Hi.").reply("They said hello.")
    session = make_session(system="Be brief.", telemetry=True, telemetry_content=True)
    session.send("Hello.")

    session.compact()

    assert [span.name for span in spans()] == [CHAT, "invoke_agent", CHAT]
    assert "They said hello." in spans()[2].attributes["gen_ai.output.messages"]
    assert "gen_ai.system_instructions" not in spans()[2].attributes


def test_a_cancel_ends_the_spans_and_is_no_error(spans, endpoint, make_session):
    endpoint.reply("Never.", fault="stall", at="content_block_start")
    stream = make_session(telemetry=True).stream("Go.")
    endpoint.wait_for_request().waiting.wait(60)

    stream.cancel()
    with pytest.raises(ProviderRequestCancelled):
        list(stream)

    ended = [(s.name, s.status.is_ok, s.attributes["turnkeep.cancelled"]) for s in spans()]
    assert ended == [(CHAT, True, True), ("invoke_agent", True, True)]


def test_there_are_no_spans_unless_asked(spans, endpoint, make_session):
    endpoint.reply("Hi.")

    make_session(telemetry_content=True).send("Go.")

    assert spans() == ()


def test_nothing_of_opentelemetry_is_imported_by_turnkeep_when_off():
    program = (
        "import sys, turnkeep.engine.turn, turnkeep; turnkeep.Agent().session();"
        "print([name for name in sys.modules if name.startswith('opentelemetry')])"
    )

    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_a_missing_extra_is_named_before_any_request(endpoint, make_session, monkeypatch):
    session = make_session(telemetry=True)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)

    with pytest.raises(ConfigError, match=r"\[otel\]"):
        session.send("Go.")

    assert (endpoint.requests, session.messages) == ([], [])
