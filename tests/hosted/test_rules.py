"""The scripted server's rules that come from the docs: does the API itself keep them?"""

import os

import anthropic
import pytest

from anthropic_plugins.endpoints.endpoint import OFFICIAL_URL
from turnkeep import Agent

pytestmark = pytest.mark.timeout(900)

HI = {"role": "user", "content": "Answer with: done"}
TEXT = {"type": "string"}


@pytest.fixture
def client(claude):
    key = claude.get("api_key") or os.environ[claude["api_key_env"]]
    with anthropic.Anthropic(api_key=key, base_url=claude.get("base_url", OFFICIAL_URL)) as made:
        yield made


@pytest.fixture
def create(claude, client):
    def create(messages=(HI,), betas=(), **fields):
        return client.beta.messages.create(
            model=claude["model"],
            max_tokens=256,
            messages=list(messages),
            betas=list(betas) or anthropic.omit,
            extra_body=fields,
        )

    return create


def record(count, shape, is_required=True):
    properties = {f"f{number}": shape for number in range(count)}
    closed = {"type": "object", "properties": properties, "additionalProperties": False}
    return closed | {"required": [*properties] if is_required else []}


def strict(schema, count=1):
    tools = [{"name": f"t{n}", "input_schema": schema, "strict": True} for n in range(count)]
    return {"tools": tools}


@pytest.mark.parametrize(
    "fields",
    [
        strict(record(1, TEXT), 21),
        strict(record(25, TEXT, is_required=False)),
        strict(record(17, {"type": ["string", "null"]})),
        strict(record(1, {"allOf": [{"$ref": "#/$defs/a"}]}) | {"$defs": {"a": TEXT}}),
        strict(record(1, {"enum": [[1], [2]]})),
        {"tools": [{"name": "t", "input_schema": record(1, TEXT), "defer_loading": True}]},
        {"billing_policy": {"type": "billing_policy", "bill_to": "self"}},
        {"server_timeout_minutes": 15},
        {
            "tools": [{"type": "mcp_toolset", "mcp_server_name": "absent"}],
            "betas": ["mcp-client-2025-11-20"],
        },
        {
            "messages": [
                {
                    "role": "assistant",
                    "content": [{"type": "compaction", "content": "Gist", "signature": "x"}],
                },
                HI,
            ],
            "context_management": {"edits": [{"type": "compact_20260112"}]},
            "betas": ["compact-2026-01-12", "compact-2026-09-04"],
        },
    ],
    ids=[
        *("strict tools", "optional", "unions", "allOf", "enum", "all deferred"),
        *("billing_policy", "server_timeout_minutes", "toolset alone", "both compactions"),
    ],
)
def test_request_is_refused(create, fields):
    with pytest.raises(anthropic.BadRequestError):
        create(**fields)


def test_system_message_is_counted_with_the_one_before(create):
    source = {"type": "base64", "media_type": "image/png", "data": "not base64"}
    messages = [
        HI,
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "done"},
        {"role": "user", "content": [{"type": "image", "source": source}]},
    ]

    with pytest.raises(anthropic.BadRequestError, match=r"messages\.2\."):
        create(messages)


def test_deferred_tool_is_added_by_name(create):
    tools = [{"name": name, "input_schema": record(1, TEXT)} for name in ("first", "second")]
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "second"}}

    reply = create(
        [HI, {"role": "system", "content": [addition]}],
        ["mid-conversation-tool-changes-2026-07-01"],
        tools=[tools[0], tools[1] | {"defer_loading": True}],
    )

    assert reply.stop_reason


def test_compaction_on_demand_is_listed_only_under_its_beta(claude, client):
    plain = client.get("/v1/models", cast_to=object)["data"]

    with Agent(**claude) as agent:
        assert any("compaction.summarize" in model["tags"] for model in agent.models())
    assert not any((model["capabilities"] or {}).get("compaction") for model in plain)
