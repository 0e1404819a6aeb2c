import json

import pytest

from turnkeep import ConfigError


def calling(calls):
    return {"role": "assistant", "content": "", "metadata": {"tool_calls": calls}}


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"role": "tool", "content": "42"}, "needs tool_call_id"),
        ({"role": "tool", "content": 42, "tool_call_id": "a"}, "a string or a list"),
        ({"role": "tool", "content": [7], "tool_call_id": "a"}, "mapping with a type"),
        ({"role": "user", "content": ["Hi"], "metadata": {}}, "mapping with a type"),
        ({"role": "user", "content": "Hi", "metadata": "x"}, "metadata must be a mapping"),
        ({"role": "user", "content": "Hi", "_metadata": 1}, "_metadata must be a mapping"),
        ({"content": "Hi", "metadata": {}}, "its role must be"),
        (calling("f"), "a list of calls"),
        (calling(["f"]), "an id, a name"),
        (calling([{"name": "f"}]), "an id, a name"),
        (calling([{"id": "a", "function": {"name": "f", "arguments": "{"}}]), "JSON text"),
    ],
)
def test_malformed_message_is_refused_with_the_cause_and_the_fix(session, message, words):
    with pytest.raises(ConfigError, match=words):
        session.extend([message])


def test_stop_details_are_stored_whole_and_shown_bounded(endpoint, session):
    details = {"category": "bio", "explanation": "x" * 100_000, "more": list(range(9999))}
    endpoint.reply("No", stop_reason="refusal", fields={"stop_details": details})

    shown = session.send("Hi").messages[-1]["metadata"]

    assert shown["stop_details"]["category"] == "bio" and len(json.dumps(shown)) < 5000
    assert session.native_messages[-1]["_metadata"]["response"]["stop_details"] == details
