"""A sound stream, and ways to damage it: events dropped, repeated or moved, values replaced."""

import json
from contextlib import suppress

from hypothesis import strategies as st

from anthropic_plugins.response import completion
from anthropic_plugins.response.reducer import Reducer
from turnkeep import ProtocolError, ProviderError, Tool
from turnkeep.testing import Raw, Script, stream_events, text, thinking, tool_use

SSE = "text/event-stream"
AGENT_OPTIONS = {"tools": [Tool(lambda a=None: "Noted", name="note")], "max_retries": 0}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"q": "a"}}
BLOCKS = [
    {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}},
    thinking("Hm", "signed"),
    SEARCH,
    {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [{"url": "u"}]},
    text("Cited") | {"citations": [{"type": "web_search_result_location", "url": "u"}]},
    {"type": "compaction", "content": "Earlier"},
    tool_use("note", {"a": [1]}, id="toolu_1") | {"caller": {"type": "direct", "tool_id": "x"}},
]
USAGE = {
    "input_tokens": 1,
    "output_tokens": 2,
    "cache_creation": {"ephemeral_5m_input_tokens": 1},
    "server_tool_use": {"web_search_requests": 1},
    "iterations": [{"type": "message", "input_tokens": 1, "model": "m"}],
    "speed": "fast",
}
FIELDS = {"id": "msg_1", "container": {"id": "c"}, "stop_details": {"category": "cyber"}}
SOUND = json.dumps([*stream_events(Script(BLOCKS, usage=USAGE, fields=FIELDS).message("m"))])
ODD_VALUES = (
    *(None, True, 0, -1, 1, 2**70, 1.5, "", " ", "\ud83d", "\0", "{", [], [None], [{}], {}),
    *({"type": []}, "text", "thinking", "tool_use", "server_tool_use", "tool_result", "image"),
    *("text_delta", "input_json_delta", "signature_delta", "message_stop", "message_start"),
    *("pause_turn", "refusal", "compaction", "max_tokens", "fallback", "error"),
)
REMOVED = object()


def paths_in(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield (*path, key)
        if isinstance(item, dict | list):
            yield from paths_in(item, (*path, key))


def damaged(replacements, moves):
    events = json.loads(SOUND)
    for (*path, last), value in replacements:
        with suppress(LookupError, TypeError):  # An earlier replacement took the place away.
            holder = events
            for key in path:
                holder = holder[key]
            if value is REMOVED:
                del holder[last]
            else:
                holder[last] = json.loads(json.dumps(value))
    for origin, place, keep in moves:
        event = events[origin % len(events)] if keep else events.pop(origin % len(events))
        if place is not None:
            events.insert(place, json.loads(json.dumps(event)))
    return events


PATHS = [path for path in paths_in(json.loads(SOUND)) if len(path) > 1]
places = st.integers(0, len(json.loads(SOUND)))
streams = st.builds(
    damaged,
    st.lists(
        st.tuples(st.sampled_from(PATHS), st.sampled_from((REMOVED, *ODD_VALUES))), max_size=3
    ),
    st.lists(st.tuples(places, st.none() | places, st.booleans()), max_size=2),
)


def through_the_reducer(events):
    reducer = Reducer(emit=lambda event: event.text.encode())
    with suppress(ProtocolError):
        any(map(reducer.feed, events))
    completion.partial_content(reducer)


def through_a_session(endpoint, agent, events):
    """However the turn ends, the session can be read and takes the next prompt."""
    session, endpoint.responder = agent.session(), lambda _: Script(["Fine"])
    endpoint.play(Raw("".join(f"data: {json.dumps(e)}\n\n" for e in events), content_type=SSE))
    with suppress(ProviderError):
        for event in session.stream("Go"):
            json.dumps(event.to_dict(), ensure_ascii=False).encode()
    assert isinstance(session.messages + session.native_messages + session.pending, list)
    assert session.send("Again").text == "Fine"
    endpoint.requests.clear()
    endpoint.refusals.clear()
