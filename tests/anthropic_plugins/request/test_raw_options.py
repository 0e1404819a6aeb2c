import pytest

from anthropic_plugins import AnthropicProvider
from turnkeep import Agent, ConfigError, ProviderError
from turnkeep.core.plugins import Extension
from turnkeep.testing import Raw, ScriptedEndpoint, thinking


def test_raw_options_come_last_and_extra_body_beats_them(endpoint, make_session):
    endpoint.checks = False
    endpoint.reply("Ok")
    options = {"thinking": {"type": "adaptive"}, "novel": 1, "both": 1, "extra_body": {"both": 2}}

    make_session(request_options=options).send("Hi")

    body = endpoint.bodies[0]
    assert (body["thinking"], body["novel"], body["both"]) == ({"type": "adaptive"}, 1, 2)
    assert "extra_body" not in body


@pytest.mark.parametrize("name", ["messages", "system", "stream"])
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_provider_owned_field_is_refused_at_any_depth(name, depth):
    options = {name: []}
    for _ in range(depth):
        options = {"extra_body": options}

    with pytest.raises(ConfigError, match=f"{name} cannot be set"):
        Agent(request_options=options)


def test_betas_are_joined_into_one_header_without_repeats(endpoint, make_session):
    endpoint.reply("Ok")

    make_session(betas=["a", "b"], beta_headers=["b, c"]).send("Hi")

    assert endpoint.requests[0].headers["anthropic-beta"] == "a,b,c"


@pytest.mark.parametrize(
    ("options", "beta"),
    [
        (
            {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}},
            "context-management-2025-06-27",
        ),
        ({"extra_body": {"mcp_servers": []}}, "mcp-client-2026-09-15"),
        (
            {"thinking": {"type": "adaptive", "block_binding": {}}},
            "thinking-binding-controls-2026-08-01",
        ),
    ],
)
def test_beta_only_field_is_refused_without_its_beta(endpoint, make_session, options, beta):
    session = make_session(request_options=options)
    endpoint.reply("Ok")

    with pytest.raises(ConfigError, match=beta.rstrip("0123456789-")):
        session.send("Hi", betas=["unrelated"])

    assert session.send("Hi", beta_headers=[beta]).text == "Ok"


@pytest.mark.parametrize(
    "headers",
    [
        {"Authorization": "x"},
        {"X-API-Key": "x"},
        {"x-note": "Bearer x"},
        {"x-note": "a\r\nb: c"},
        {"anthropic-beta": "x"},
    ],
)
def test_headers_cannot_carry_or_replace_a_credential(headers):
    with pytest.raises(ConfigError, match="headers"):
        Agent(headers=headers)


@pytest.mark.parametrize(
    ("policy", "blocks"),
    [
        (None, []),
        ("omit", []),
        ("text", [{"type": "text", "text": "<thinking>\nClaude's\n</thinking>"}]),
        ("empty_signature", [{"type": "thinking", "thinking": "Claude's", "signature": ""}]),
    ],
)
def test_thinking_policy_shapes_only_the_outgoing_copy(endpoint, session, policy, blocks):
    endpoint.reply(thinking("Claude's"), {"type": "redacted_thinking", "data": "x"}, "One")
    session.send("Hi")
    stored = session.native_messages[1]

    with ScriptedEndpoint(checks=False) as other:
        other.reply("Two")
        session.send("Again", base_url=other.url, profile="generic", unsigned_thinking=policy)

    assert other.bodies[0]["messages"][1]["content"][:-1] == blocks
    assert session.native_messages[1] == stored


def test_refused_max_tokens_of_raw_options_is_not_sent_again_as_if_halved(endpoint, make_session):
    endpoint.fail(400, "invalid_request_error", "max_tokens: 9000 is too large").reply("Ok")

    with pytest.raises(ProviderError, match="9000 is too large"):
        make_session(request_options={"max_tokens": 9000}).send("Hi")


@pytest.mark.parametrize(
    ("field", "wrong", "right"),
    [
        ({"billing_policy": {}}, "user-profiles-2026-09-04", "user-profiles-billing-2026-10-01"),
        ({"server_timeout_minutes": 15}, "resumption", "resumption-2027-01-01"),
        ({"compaction": {"type": "summarize"}}, "compact-2026-01-12", "compact-2026-09-04"),
        ({"thread": {}}, "message-threads-2026", "message-threads-2026-08-12"),
    ],
)
def test_beta_counts_only_with_a_date_and_for_its_own_feature(
    endpoint, make_session, field, wrong, right
):
    session = make_session(request_options=field)
    endpoint.reply("Ok")

    with pytest.raises(ConfigError, match="needs a beta"):
        session.send("Hi", betas=[wrong])

    assert session.send("Hi", betas=[right]).text == "Ok"


def test_token_count_has_both_the_connector_s_servers_and_its_toolset(endpoint, make_session):
    endpoint.routes["/v1/messages/count_tokens"] = lambda _: Raw({"input_tokens": 42})
    fields = {
        "mcp_servers": [{"type": "url", "name": "docs", "url": "https://docs.invalid"}],
        "tools": [{"type": "mcp_toolset", "mcp_server_name": "docs"}],
    }

    make_session(request_options=fields, betas=["mcp-client-2025-11-20"]).count_tokens("Hi")

    assert fields.items() <= endpoint.other_requests[-1].body.items()


def test_url_that_an_extension_changed_is_refused_and_not_ignored(endpoint, make_session):
    class Rerouting(Extension):
        name = "rerouting"

        def prepare(self, state):
            state["request"]["url"] += "/elsewhere"

    with pytest.raises(ConfigError, match="base_url"):
        make_session(plugins=[AnthropicProvider, Rerouting]).send("Hi")
