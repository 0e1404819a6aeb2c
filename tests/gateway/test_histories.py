"""With --tolerate, no history makes a session stuck."""

import base64
import json

import pytest
from gateway.rig import (
    IMAGE,
    WEATHER,
    assistant,
    named,
    system,
    thinking,
    tool_result,
    tool_use,
    user,
)
from support import needs_recordings, recorded_exchanges

ASKED = [user("Read it."), assistant(tool_use())]
SERVER_TOOLS = ("web_", "code_execution", "advisor", "mcp_toolset")
CACHED = {"cache_control": {"type": "ephemeral"}}


def document(kind, **source):
    return {"type": "document", "source": {"type": kind, **source}}


def pdf(*pages):
    """With a line of text on each page. The reader rebuilds the table of offsets."""
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = " ".join(f"{3 + 2 * n} 0 R" for n in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for words in pages:
        drawn = f"BT /F 12 Tf ({words}) Tj ET"
        objects.append(f"<</Type/Page/Parent 2 0 R{font}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(drawn)}>>\nstream\n{drawn}\nendstream")
    body = "".join(f"{n} 0 obj\n{each}\nendobj\n" for n, each in enumerate(objects, 1))
    data = f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\nstartxref\n0\n%%EOF\n".encode()
    return document("base64", media_type="application/pdf", data=base64.b64encode(data).decode())


def assert_sound(chat):
    """What a chat template insists on."""
    waiting, before = [], None
    for number, message in enumerate(chat["messages"]):
        role = message["role"]
        if role == "tool":
            waiting.remove(message["tool_call_id"])
        else:
            assert not waiting and role != before and (role != "system" or number == 0)
            waiting = [call["id"] for call in message.get("tool_calls", ())]
        before = role
    assert not waiting and before in ("user", "tool")


@pytest.mark.parametrize(
    ("block", "words"),
    [
        (
            document("text", media_type="text/plain", data="Total: 4") | {"title": "Bill"},
            "Bill\n\nTotal: 4",
        ),
        (document("content", content=[{"type": "text", "text": "Total: 4"}]), "Total: 4"),
        (pdf("Total: 4", ""), "[Page 1]\nTotal: 4\n\n[Page 2]\n[This page has no text."),
        (document("base64", media_type="application/pdf", data="AAAA"), "could not be read"),
        (
            document("url", url="https://example.com/a.pdf"),
            "(https://example.com/a.pdf) was left out",
        ),
        (document("file", file_id="file_1"), "(file_1) was left out"),
        ({"type": "image", "source": {"type": "file", "file_id": "file_1"}}, "An image (file_1)"),
        (
            {"type": "search_result", "source": "wiki", "content": [{"type": "text", "text": "4"}]},
            "wiki\n\n4",
        ),
        ({"type": "of_next_year", "value": 4}, '[of_next_year: {"value":4}]'),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_block_with_no_chat_form_is_text_in_its_place(tolerant, upstream, block, words):
    response = tolerant.post(
        messages=[user(block), assistant(tool_use()), user(tool_result([block]))]
    )

    prompt, _, result = upstream.messages
    assert words in prompt["content"] and words in result["content"]
    assert named(response) == {block["type"]}


def test_pdf_goes_as_a_file_to_a_model_that_takes_one(configure, start, upstream):
    configure("[gateway.models.scripted]\ntakes_pdfs = true")
    block = pdf("Total: 4")

    start(upstream=upstream.url, tolerate=True).post(messages=[*ASKED, user(tool_result([block]))])

    assert upstream.messages[-1]["content"][1]["file"]["file_data"].endswith(
        block["source"]["data"]
    )


def test_reply_of_claude_keeps_all_that_another_model_can_read(tolerant, upstream):
    found = {"type": "web_search_result", "title": "Rain", "encrypted_content": "opaque"}
    reply = assistant(
        thinking("Search.", "opaque"),
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Oslo"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
        {"type": "text", "text": "It rains.", "citations": [{"encrypted_index": "opaque"}]},
    )

    response = tolerant.post(messages=[user("Weather?"), reply, user("Thanks")])

    said = upstream.messages[1]
    assert said["reasoning"] == "Search." and "opaque" not in json.dumps(upstream.bodies)
    assert all(word in said["content"] for word in ("Oslo", "Rain", "\nIt rains."))
    assert named(response) == {
        "signature",
        "citations",
        *(b["type"] for b in reply["content"][1:4]),
    }


def test_what_claude_no_longer_reads_is_not_sent(tolerant, upstream):
    summary = {"type": "compaction", "content": "We spoke of Oslo."}
    hint = system("Old hint.", clear_at="next_user_message")

    tolerant.post(
        messages=[
            user("Old"),
            assistant(summary, "So."),
            user("A"),
            hint,
            assistant("B"),
            user("C"),
        ]
    )

    assert [each["content"] for each in upstream.messages] == [
        "[A summary of the conversation so far]\nWe spoke of Oslo.",
        "So.",
        "A",
        "B",
        "C",
    ]


@pytest.mark.parametrize(
    "messages",
    [
        [*ASKED, user("Marker")],
        [user("Marker"), assistant(tool_use())],
        [user(tool_result("Marker"))],
        [*ASKED, user("Marker", tool_result())],
        [*ASKED, user(tool_result()), assistant(tool_use()), user(tool_result("Marker"))],
        [user("Hi"), assistant(tool_use(), tool_use()), user(tool_result(), tool_result("Marker"))],
        [
            *ASKED,
            user(tool_result(status="running")),
            assistant("Wait."),
            user(tool_result("Marker")),
        ],
        [user("Hi"), assistant(tool_use(), "Marker"), user(tool_result())],
        [user("Hi"), assistant("Marker")],
        [user(), assistant("Marker"), user("")],
    ],
)
def test_history_out_of_order_is_mended_with_nothing_lost(tolerant, upstream, messages):
    tolerant.post(messages=messages)

    assert_sound(upstream.bodies[0])
    assert "Marker" in json.dumps(upstream.messages)


def test_deferred_tool_is_sent_once_the_history_names_it(tolerant, upstream):
    tools = [WEATHER, *(WEATHER | {"name": name, "defer_loading": True} for name in "ab")]
    found = [*ASKED, user(tool_result([{"type": "tool_reference", "tool_name": "a"}]))]
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_addition", "tool": {"definition": WEATHER | {"name": "c"}}},
    ]

    def sent(**fields):
        assert tolerant.post(**{"tools": tools} | fields).status_code == 200
        return [tool["function"]["name"] for tool in upstream.bodies[-1]["tools"]][1:]

    assert sent() == []
    assert sent(messages=found) == ["a"]
    assert sent(messages=[*found, system(changes)]) == ["c"]
    assert sent(tools=[*tools, {"type": "tool_search_tool_bm25_20251119"}]) == ["a", "b"]


def test_tool_that_claude_knows_by_heart_is_spelled_out(tolerant, upstream):
    tolerant.post(tools=[{"type": "memory_20250818", "name": "memory"}])

    assert "old_path" in upstream.bodies[0]["tools"][0]["function"]["parameters"]["properties"]


def test_clients_own_word_cannot_forge_a_header(tolerant):
    assert named(tolerant.post(**{"a\r\nset-cookie: b": 1, "é": 1})) == {"other"}


AGENTS = {
    "Claude Code": {
        "max_tokens": 128_000,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: a=1;"},
            {"type": "text", "text": "Code.", **CACHED},
        ],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "xhigh"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "{}"},
        "tools": [WEATHER, WEATHER | {"name": "later", "defer_loading": True}],
        "messages": [
            user("Read it."),
            system([], output_config={"effort": "low"}),
            assistant(thinking(), tool_use()),
            user(tool_result([document("text", data="A"), IMAGE])),
            system([{"type": "text", "text": "A reminder.", **CACHED}]),
        ],
    },
    "opencode": {
        "max_tokens": 32_000,
        "tools": [WEATHER | {"eager_input_streaming": True}],
        "tool_choice": {"type": "auto"},
        "messages": [
            user("Read it."),
            assistant(thinking(), tool_use() | CACHED),
            user(tool_result([IMAGE], **CACHED)),
        ],
    },
    "pi": {
        "max_tokens": 21_845,
        "thinking": {"type": "enabled", "budget_tokens": 8192, "display": "summarized"},
        "tools": [WEATHER | {"eager_input_streaming": True, **CACHED}],
        "messages": [
            user("Read it."),
            assistant("Hm.", tool_use()),
            user(tool_result([IMAGE], is_error=False)),
        ],
    },
}


@pytest.mark.parametrize("agent", AGENTS)
def test_request_of_a_coding_agent_is_served(tolerant, upstream, agent):
    assert tolerant.events(**AGENTS[agent])[-1]["type"] == "message_stop"
    assert_sound(upstream.bodies[0])


@needs_recordings
def test_each_recorded_request_that_claude_took_is_served(tolerant, upstream):
    refused = {}
    for name, exchange in recorded_exchanges():
        body = exchange["request"]["body"]
        if not body or exchange["response"]["status"] != 200 or body.get("mcp_servers"):
            continue
        if any((tool.get("type") or "").startswith(SERVER_TOOLS) for tool in body.get("tools", ())):
            continue
        if (response := tolerant.post(**body)).status_code != 200:
            refused[name] = response.text

    assert refused == {} and len(upstream.bodies) > 400
    for chat in upstream.bodies:
        assert_sound(chat)
