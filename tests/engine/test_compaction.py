import json

import pytest
from support import assert_append_only, flat, needs_recordings, recorded_exchanges, said, types_in

from turnkeep import Agent, Attachment, ProviderError, Tool, ToolContext
from turnkeep.core.plugins import Extension
from turnkeep.core.registry import installed_plugins
from turnkeep.testing import Raw, Script, thinking, tool_use

TOO_LONG = Raw.error(400, "invalid_request_error", "prompt is too long")


def is_summary(request):
    return b"Write only the summary" in request.data


def with_window(window, answer=lambda _: [thinking("Hm"), "Ok"]):
    """An endpoint that counts four bytes to a token."""

    def respond(request):
        tokens = len(request.data) // 4
        usage = {"input_tokens": tokens, "output_tokens": 5}
        blocks = ["The gist."] if is_summary(request) else answer(request)
        return TOO_LONG if tokens > window else Script(blocks, usage=usage)

    return respond


def test_compact_puts_a_summary_in_place_and_keeps_the_history(endpoint, make_session):
    endpoint.responder = with_window(10_000)
    for prompt in ("My name is Ada.", "Two"):
        make_session(system="Be brief.").send(prompt)
    before = (session := make_session()).native_messages

    assert session.compact() == "The gist."
    assert (session.native_messages, session.usage.output_tokens) == (before, 15)
    make_session().send("Three")
    make_session().send("Four")

    assert b"Ada" in endpoint.requests[2].data
    assert (b"Ada" in endpoint.requests[3].data, b"The gist." in endpoint.requests[3].data) == (
        False,
        True,
    )
    assert endpoint.bodies[3]["system"] == "Be brief."
    assert_append_only(endpoint.bodies[3:])


@pytest.mark.parametrize(
    "failure",
    [Raw.error(401, "authentication_error", "No"), Script([]), Script(["Half"], fault="cut")],
)
def test_failed_compaction_changes_nothing(endpoint, session, failure):
    endpoint.reply("One").play(failure).reply("Two")
    session.send("Hi")

    with pytest.raises(ProviderError):
        session.compact()
    session.send("Again")

    assert_append_only(endpoint.bodies[::2])


def test_compaction_comes_before_the_limit_and_voids_the_kept_signatures(endpoint, make_session):
    endpoint.responder = with_window(2000)
    session = make_session(context_window=2000)

    fills = [session.send("word " * 80) and session.context_fill for _ in range(30)]

    assert 0.6 < max(fills) < 0.9
    assert 1 < sum(map(is_summary, endpoint.requests)) < 12
    assert max(len(request.data) for request in endpoint.requests) <= 8000


def test_summary_request_that_is_too_long_itself_is_made_in_pieces(endpoint, make_session):
    endpoint.responder = with_window(100_000)
    session = make_session()
    for number in range(10):
        session.send(f"fact-{number} " + "word " * 400)
    endpoint.responder, seen = with_window(1500), len(endpoint.requests)

    assert session.send("Go on").text == "Ok"

    accepted = b"".join(r.data for r in endpoint.requests[seen:] if len(r.data) // 4 <= 1500)
    assert all(b"fact-%d " % number in accepted for number in range(10))


@pytest.mark.parametrize("size", [1500, 60_000])
def test_long_turn_is_cut_only_where_calls_and_results_stay_together(endpoint, make_session, size):
    calls = iter([[thinking("Hm"), tool_use("read"), tool_use("read")] for _ in range(8)])
    endpoint.responder = with_window(3000, lambda _: next(calls, ["Done"]))
    session = make_session(tools=[Tool(lambda: "x" * size, name="read")], context_window=3000)

    assert session.send("Read it all").text == "Done"  # The endpoint checks each pairing.
    assert b"Read it all" in endpoint.requests[-1].data


def test_prompt_that_can_never_fit_costs_no_summary_and_changes_nothing(endpoint, make_session):
    endpoint.responder = with_window(2000)
    session = make_session(context_window=2000)
    session.send("One")

    with pytest.raises(ProviderError, match="too long"):
        session.send("word " * 5000)
    session.send("Two")

    assert not any(map(is_summary, endpoint.requests))


def test_automatic_compaction_can_be_switched_off(endpoint, make_session):
    endpoint.reply("One").play(TOO_LONG)
    session = make_session(auto_compact=False)
    session.send("Hi")

    with pytest.raises(ProviderError, match="too long"):
        session.send("Again")


def test_count_is_the_endpoints_or_else_a_marked_estimate(endpoint, session):
    estimate = session.count_tokens("word " * 700)
    endpoint.routes["/v1/messages/count_tokens"] = lambda _: Raw({"input_tokens": 42})

    counted = session.count_tokens("Hi")

    assert (counted, counted.is_estimate, estimate.is_estimate) == (42, False, True)
    assert 900 < estimate < 1100
    assert "max_tokens" not in endpoint.other_requests[-1].body
    assert session.messages == []


def offering(endpoint, capabilities):
    endpoint.models = [
        {"id": endpoint.model, "max_input_tokens": 200_000, "capabilities": capabilities}
    ]


THRESHOLD = {"context_management": {"supported": True, "compact_20260112": {"supported": True}}}


def test_model_that_compacts_itself_is_asked_to_once_the_conversation_is_long(endpoint, session):
    offering(endpoint, THRESHOLD)
    endpoint.reply("One", usage={"input_tokens": 170_000, "output_tokens": 5}).reply("Two")

    session.send("Hi")
    session.send("Again")

    edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 160_000}}
    assert [body.get("context_management") for body in endpoint.bodies] == [None, {"edits": [edit]}]


@needs_recordings
def test_recorded_compaction_block_is_exposed_and_goes_back_with_its_beta(endpoint, session):
    offering(endpoint, THRESHOLD)
    recorded = next(
        each for name, each in recorded_exchanges() if "anthropic-compaction.1.chunks" in name
    )
    endpoint.play(Raw(recorded["response"]["body"], content_type="text/event-stream")).reply("Ok")

    summary = session.send("Hi").messages[-1]["metadata"]["summary"]
    session.send("Again")

    assert flat(endpoint.bodies[1])[1][1]["content"] == summary
    assert endpoint.requests[1].headers["anthropic-beta"] == "compact-2026-01-12"


def test_summary_on_demand_is_the_endpoints_block_there_and_its_text_elsewhere(endpoint, session):
    offering(endpoint, {"compaction": {"supported": True, "summarize": {"supported": True}}})
    block = {"type": "compaction", "content": "The gist.", "signature": "signed"}
    endpoint.reply("One").reply(block, stop_reason="compaction").reply("Two").reply("Three")
    session.send("Hi")

    assert session.compact() == "The gist."
    session.send("Again")
    session.send("Elsewhere", profile="llama-server")

    assert endpoint.bodies[1]["compaction"] == {"type": "summarize"}
    assert flat(endpoint.bodies[2])[0] == ("assistant", block)
    assert set(types_in(endpoint.bodies[3])) == {"text"}
    assert "The gist." in json.dumps(endpoint.bodies[3])


def test_context_editing_is_one_setting(endpoint, make_session):
    endpoint.reply("Ok")

    make_session(anthropic_context_editing="both").send("Hi")

    edits = endpoint.bodies[0]["context_management"]["edits"]
    assert [edit["type"] for edit in edits] == [
        "clear_thinking_20251015",
        "clear_tool_uses_20250919",
    ]


@pytest.mark.timeout(400)
def test_conversation_on_a_real_server_runs_to_three_times_its_window(live):
    session = Agent(**live).session()

    answers = {session.send(f"{'x' * 1000} Oslo").text for _ in range(25)}

    assert answers == {"Oslo is the capital of Norway."}
    assert len(session.messages) == 50


@pytest.mark.parametrize(
    "unfinished",
    [Script(["Half of"], stop_reason="max_tokens"), Script(["I will look.", tool_use("read")])],
    ids=["cut", "call"],
)
def test_only_a_finished_summary_replaces_history(endpoint, session, unfinished):
    session.extend([{"role": role, "content": "Words"} for role in ("user", "assistant") * 2])
    endpoint.play(unfinished).reply("Whole.")

    assert session.compact() == "Whole."
    first, second = (body["max_tokens"] for body in endpoint.bodies)
    assert second == first * (2 if unfinished.stop_reason == "max_tokens" else 1)


def test_summarizer_reads_attached_text_and_all_of_a_long_message(endpoint, make_session):
    endpoint.responder = with_window(10**6)
    pdf = Attachment("scan.pdf", b"%PDF-1.4\n\0")
    attached = [Attachment("notes.txt", b"The code is 4711."), pdf]
    make_session().send("a " * 20_000 + "MIDDLE" + " z" * 20_000, attachments=attached)

    summary = make_session(context_window=3000).compact()

    read = b"".join(each.data for each in endpoint.requests if is_summary(each))
    assert b"MIDDLE" in read and b"4711" in read
    assert "without seeing these attachments: scan.pdf" in summary


def test_summary_is_asked_for_on_the_cached_conversation(endpoint, make_session):
    usage = {"input_tokens": 5, "cache_creation_input_tokens": 2000, "output_tokens": 5}
    endpoint.responder = lambda _: Script(["Ok"], usage=usage)
    session = make_session(system="Be brief.", tools=[Tool(name="read")])
    session.send("One")
    session.send("Two")

    session.compact()

    assert is_summary(endpoint.requests[-1])
    assert_append_only(endpoint.bodies)


@pytest.mark.parametrize("model", ["claude-sonnet-5-6", "claude-sonnet-4-6"])
def test_new_process_reads_only_an_outline_and_sends_the_same_request(endpoint, make_agent, model):
    def count(context: ToolContext) -> int:
        context.state["n"] = context.state.get("n", 0) + 1
        return context.state["n"]

    def agent(system="Be brief."):
        return make_agent(tools=[count], system=system, model=model)

    session = agent("Be kind.").session("s")
    endpoint.reply(thinking("Hm."), tool_use("count")).reply("Counted.")
    session.send("Count")
    session = agent().session("s")
    for number in range(12):
        endpoint.reply(thinking("Hm."), f"Answer {number}" * 20)
        session.send(f"Question {number}")
    endpoint.reply("The gist.")
    session.compact()
    whole, read = session.fork(), []

    class Spy(Extension):
        name = "spy"

        def prepare(self, state):
            read.append(len(state["history"].entries))

    fresh = make_agent(
        tools=[count], system="Be brief.", model=model, plugins=[*installed_plugins(), Spy]
    )
    replies = []
    for each in (whole, fresh.session("s")):
        endpoint.reply(tool_use("count", id="toolu_next")).reply("Counted.")
        replies.append(each.send("Again"))

    assert endpoint.bodies[-4:-2] == endpoint.bodies[-2:]
    assert read[0] < len(whole.messages) - 8
    assert replies[1].messages[2]["content"] == "2"
    assert [[m["metadata"]["native_indices"] for m in r.messages] for r in replies[1:]] == [
        [m["metadata"]["native_indices"] for m in replies[0].messages]
    ]
    assert said(fresh.session("s")) == said(whole)
