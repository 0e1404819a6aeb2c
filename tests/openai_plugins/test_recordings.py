"""Each recorded exchange with api.openai.com, through the SDK and a socket."""

import json

import pytest
from support import SHARED, recorded_exchanges

from turnkeep import ProviderError
from turnkeep.testing import Raw

pytestmark = pytest.mark.skipif(
    not (SHARED / "responses-recordings").is_dir(),
    reason="the recordings are not beside this checkout",
)
CATEGORIES = {
    "invalid_api_key": "authentication",
    "context_length_exceeded": "too_long",
    "model_not_found": "not_found",
}


def as_recorded(response):
    """The last state of the response, with each item as it was when it was done."""
    if "event-stream" not in response["content_type"]:
        return json.loads(response["body"])
    lines = response["body"].split("\n")
    events = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    done = {e["item"]["id"]: e["item"] for e in events if e["type"].endswith("output_item.done")}
    last = events[-1]["response"]
    return last | {"output": [done.get(item["id"], item) for item in last["output"]]}


def check_reply(endpoint, session, recorded, events):
    output, usage = recorded["output"], recorded["usage"]
    parts = [part for item in output if item["type"] == "message" for part in item["content"]]
    calls = [item for item in output if item["type"] == "function_call"]
    view = session.messages[1]
    shown = [
        e.text
        for e in events[: [*map(is_between_rounds, events), True].index(True)]
        if e.type == "text"
    ]

    assert session.native_messages[1]["content"] == output
    assert view["content"] == "".join(part["text"] for part in parts) == "".join(shown)
    assert [(c["id"], c["name"], c["input"]) for c in view["metadata"].get("tool_calls", ())] == [
        (call["call_id"], call["name"], json.loads(call["arguments"])) for call in calls
    ]
    counts = view["metadata"]["usage"]
    prompt = [counts[f"{name}_tokens"] or 0 for name in ("input", "cache_read", "cache_write")]
    assert (sum(prompt), counts["output_tokens"]) == (usage["input_tokens"], usage["output_tokens"])
    assert counts["cost"] is not None
    if not calls:
        session.send("And?")
    assert endpoint.bodies[-1]["input"][1 : len(output) + 1] == output


def is_between_rounds(event):
    return event.type == "tool_result"


@pytest.mark.parametrize("share", range(4))
def test_each_reply_is_stored_shown_priced_and_sent_back_as_it_came(endpoint, make_agent, share):
    exchanges = [*recorded_exchanges("responses-recordings", "/responses")][share::4]
    endpoint.checks, agent = False, make_agent(store=None, max_retries=0)
    assert len(exchanges) > 100
    for name, exchange in exchanges:
        print(name)
        response = exchange["response"]
        recorded, model = as_recorded(response), exchange["request"]["body"]["model"]
        session = agent.session()
        endpoint.play(Raw(response["body"], response["status"], response["content_type"]))
        if response["status"] == 200 and recorded["status"] != "queued":
            endpoint.reply()
            check_reply(endpoint, session, recorded, list(session.stream("Go", model=model)))
            continue
        with pytest.raises(ProviderError) as caught:
            session.send("Go")
        error = recorded["error"]
        expected = CATEGORIES.get(error["code"], "invalid_request") if error else "protocol"
        assert (caught.value.category, caught.value.retryable) == (expected, False)
