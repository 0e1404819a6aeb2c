"""The translation, without sockets, on input that no one wrote by hand."""

import json
from contextlib import suppress
from itertools import pairwise

from gateway.rig import (
    WEATHER,
    assistant,
    call,
    delta,
    finish,
    more,
    request,
    system,
    tool_result,
    tool_use,
    user,
)
from hypothesis import given
from hypothesis import strategies as st

from turnkeep.gateway import calls, chunks
from turnkeep.gateway.errors import ApiError
from turnkeep.gateway.output import Events, Whole, empty_message
from turnkeep.gateway.reply import Reply
from turnkeep.gateway.request import parse, translate

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)
INPUTS = st.dictionaries(st.text(max_size=4), VALUES, max_size=3)


def translated(tolerate=True, **fields):
    return translate(parse(json.dumps(request(**fields)).encode()), tolerate=tolerate)


def play(steps, output, stream, tolerate=False):
    reply = Reply(translated(tolerate, stream=stream), output)
    for step in steps:
        reply.feed(chunks.parse(json.dumps(step)))
    reply.finish(1)


def streamed(steps, tolerate=False):
    """The blocks that a client rebuilds, checking that one is open at a time."""
    frames, content, pieces = [], [], None
    play(steps, Events(empty_message("m", "m", 1), frames), True, tolerate)
    for event in (json.loads(frame.partition(b"data: ")[2]) for frame in frames[1:-2]):
        if event["type"] == "content_block_start":
            assert pieces is None
            content.append(event["content_block"])
            pieces = []
        elif event["type"] == "content_block_delta":
            pieces.append(list(event["delta"].values())[1])
        else:
            kind, text, pieces = content[-1]["type"], "".join(pieces), None
            content[-1] |= {"input": json.loads(text)} if kind == "tool_use" else {kind: text}
        assert event["index"] == len(content) - 1
    assert pieces is None
    return content


@given(st.lists(INPUTS, max_size=3), st.text(), st.text(), st.randoms())
def test_any_cutting_of_a_reply_gives_the_same_message(inputs, thought, text, random):
    steps = [delta(reasoning=thought), delta(content=text)]
    steps += [call("", id=f"c{n}", index=n) for n in range(len(inputs))]
    left = {
        n: json.dumps(each, ensure_ascii=random.random() < 0.5) for n, each in enumerate(inputs)
    }
    while left:
        n, size = random.choice(list(left)), random.randint(1, 9)
        steps.append(more(left[n][:size], n))
        if rest := left.pop(n)[size:]:
            left[n] = rest
    message = empty_message("m", "m", 1)

    play([*steps, finish()], Whole(message), stream=False)

    assert streamed([*steps, finish()]) == message["content"]
    assert [block["input"] for block in message["content"] if "input" in block] == inputs


@given(
    st.lists(st.sampled_from(["text", "blank", "thought", "whole", "pieces"]), max_size=6),
    st.booleans(),
)
def test_whatever_the_gateway_emits_it_takes_back(order, tolerate):
    steps = []
    for n, kind in enumerate(order):
        steps += {
            "text": [delta(content="So.")],
            "blank": [delta(content="\n")],
            "thought": [delta(reasoning="Hm.")],
            "whole": [call("{}", index=n)],
            "pieces": [call("{", index=n), more("}", n)],
        }[kind]
    try:
        content = streamed([*steps, finish()], tolerate)
    except ApiError:
        assert not tolerate and {"text", "thought"} & set(order[order.index("pieces") :])
        return
    results = [tool_result(id=block["id"]) for block in content if "id" in block]

    back = translated(tolerate, messages=[user("Hi"), assistant(*content), user(*results, "Go on")])

    said = back.chat["messages"][1]
    assert said["content"].replace("\n", "") == "So." * order.count("text")
    assert said.get("reasoning_content", "") == "Hm." * order.count("thought")
    assert len(results) == order.count("whole") + order.count("pieces")


@given(st.dictionaries(st.text(max_size=4), VALUES, min_size=1, max_size=3), st.booleans())
def test_arguments_that_stop_anywhere_are_handed_on_with_no_usable_field(value, is_ascii):
    text = json.dumps(value, ensure_ascii=is_ascii)
    for end in range(1, len(text)):
        (block,) = streamed([call(text[:end]), finish()], tolerate=True)

        assert block["input"].pop("INVALID_JSON") == text[:end]
        assert set(block["input"].values()) <= {None}


@given(
    st.sampled_from(["<think>a<b</think>\n\nc<think>", " <thought>a<b</thought>c<think>"]),
    st.randoms(),
)
def test_tags_cut_anywhere_part_thinking_from_text(text, random):
    cuts = [0, *sorted(random.sample(range(len(text)), 8)), len(text)]
    steps = [delta(content=text[start:end]) for start, end in pairwise(cuts)]

    thought, said = streamed([*steps, finish()], tolerate=True)

    assert (thought["thinking"], said["text"].lstrip()) == ("a<b", "c<think>")


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@given(VALUES)
def test_any_value_in_any_place_is_translated_or_refused_and_never_a_crash(value):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A"}}
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "A"}}
    summary = {"type": "compaction", "content": "So far."}
    searched = {"type": "web_search_tool_result", "content": [{"title": "T"}]}
    added = {"type": "tool_addition", "tool": {"definition": {"name": "b", "input_schema": {}}}}
    body = request(
        system=[{"type": "text", "text": "Be brief."}],
        tools=[json.loads(json.dumps(WEATHER)) | {"type": "custom"}],
        tool_choice={"type": "tool", "name": "get_weather"},
        stop_sequences=["END"],
        output_config={"format": {"type": "json_schema", "schema": {}}},
        messages=[
            user("Hi"),
            assistant(summary, searched, tool_use()),
            user(tool_result([image, document], status="failed")),
            system([added], output_config={"effort": "low"}),
        ],
        thinking={"type": "enabled", "budget_tokens": 1024},
    )
    assert translated(**body).chat["stop"] == ["END"]

    for holder, key in list(places(body)):
        kept, holder[key] = holder[key], value
        with suppress(ApiError):
            translated(**body)
        holder[key] = kept


def test_work_on_long_arguments_grows_with_their_length_alone(monkeypatch):
    read, decode = [], calls._decode_object
    monkeypatch.setattr(
        calls, "_decode_object", lambda text: read.append(len(text)) or decode(text)
    )

    content = streamed([call('{"a": "'), *[more("word ")] * 20_000, more('"}'), finish()])

    assert len(content[0]["input"]["a"]) == 100_000
    assert sum(read) < 150 * 100_000  # A check at each piece would read 10,000 times the length.
