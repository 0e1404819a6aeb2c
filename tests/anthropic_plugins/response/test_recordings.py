"""Real replies, replayed: reduced as the SDK would, stored exactly, and sent back exactly."""

import json

import anthropic
import pytest
from support import needs_recordings, recorded_exchanges

from turnkeep import ProtocolError, ProviderError
from turnkeep.testing import Raw

pytestmark = needs_recordings

# What the SDK's accumulator cannot serve as the reference for, and what we do with it.
REFUSED = {
    "vercel__ai/spliced-message-start.chunks#0": "a second message begins inside the first",
}
CUT_CALL = "anthropics__anthropic-sdk-python/incomplete_partial_json_response#0"


def replies(folder):
    for name, exchange in recorded_exchanges(folder):
        response = exchange["response"]
        yield name, Raw(response["body"], response["status"], response["content_type"] or "")


@pytest.fixture
def client(endpoint):
    with anthropic.Anthropic(base_url=endpoint.url, api_key="unused", max_retries=0) as made:
        yield made


def content_by_the_sdk(endpoint, client, raw):
    if "event-stream" not in raw.content_type:
        return json.loads(raw.body)["content"] or []
    endpoint.play(raw)
    with client.beta.messages.stream(model="m", max_tokens=1, messages=[]) as stream:
        blocks = [block.to_dict(warnings=False) for block in stream.get_final_message().content]
    return [{key: value for key, value in b.items() if key != "parsed_output"} for b in blocks]


def without_nulls(blocks):
    """The SDK writes a null for a key that a compaction delta lacks."""
    return [{key: value for key, value in block.items() if value is not None} for block in blocks]


def as_promised(message):
    """The reply after the documented repairs, worked out apart from the provider's code."""
    if message["_metadata"]["raw_stop_reason"] == "refusal":
        return []
    content = message["content"]
    switch = max((at for at, b in enumerate(content) if b["type"] == "fallback"), default=0)
    answered = {block.get("tool_use_id") for block in content}
    dangling = {
        b["id"] for b in content if b["type"] in ("server_tool_use", "mcp_tool_use")
    } - answered
    return [
        {k: v for k, v in block.items() if k != "caller" or v.get("tool_id") not in dangling}
        for at, block in enumerate(content)
        if block.get("text", "x").strip()
        and block.get("id") not in dangling
        and not (at < switch and block["type"] in ("thinking", "tool_use"))
    ]


def test_every_recorded_reply_is_reduced_stored_and_sent_back(endpoint, client, make_agent):
    endpoint.checks = False
    agent, restarted = (
        make_agent(profile="generic", max_rounds=1, max_retries=0) for _ in range(2)
    )
    checked = 0
    for name, raw in replies("recordings"):
        if raw.status != 200 or name in REFUSED:
            continue
        endpoint.play(raw)
        agent.session(name).send("Go.")
        session = restarted.session(name)
        stored = session.native_messages[1]
        expected = content_by_the_sdk(endpoint, client, raw)
        if name == CUT_CALL:  # The SDK guesses at the rest; we keep the text and run nothing.
            expected[-1]["input"] = {}
            assert stored["_metadata"]["raw_inputs"]["1"].startswith('{"filename"')
        assert without_nulls(stored["content"]) == without_nulls(expected), name
        if "json" in raw.content_type:
            assert json.dumps(stored["content"]) == json.dumps(expected), name

        endpoint.reply("Done.")
        session.send("Next.")
        sent = [
            b
            for m in endpoint.bodies[-1]["messages"]
            if m["role"] == "assistant"
            for b in m["content"]
        ]
        assert json.dumps(sent) == json.dumps(as_promised(stored)), name
        checked += 1
    assert checked > 580


def test_a_corrupt_recording_is_a_protocol_error(endpoint, session):
    for name in REFUSED:
        endpoint.play(dict(replies("recordings"))[name])
        with pytest.raises(ProtocolError, match="second message"):
            session.send("Go.")


def test_recorded_errors_are_classified(endpoint, make_session):
    session, seen = make_session(max_retries=0), set()
    for _, raw in (*replies("recordings"), *replies("endpoints/recordings")):
        if raw.status != 200:
            endpoint.play(raw)
            with pytest.raises(ProviderError) as caught:
                session.send("Go.")
            seen.add((raw.status, caught.value.category))

    assert seen >= {
        (400, "too_long"),
        (400, "invalid_request"),
        (401, "authentication"),
        (429, "rate_limit"),
    }


def test_recorded_replies_of_local_servers_end_as_they_should(endpoint, make_agent):
    endpoint.checks = False
    agent, unfinished = make_agent(profile="generic", max_rounds=1, max_retries=0), []
    for name, raw in replies("endpoints/recordings"):
        if raw.status == 200:
            endpoint.play(raw)
            try:
                agent.session().send("Go.")
            except ProtocolError:
                unfinished.append(name)

    assert unfinished == ["ollama/repeated_token#0", "ollama/repeated_token#1"]
