"""Following, steering and cancelling from outside. Another agent stands for another process."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import pytest
from support import Gate, assert_append_only, die, killed_in, results_in, text_of, wait_until

from turnkeep import (
    ConfigError,
    ProviderError,
    ProviderRequestCancelled,
    SessionBusy,
    Tool,
    ToolContext,
    TurnInterrupted,
)
from turnkeep.testing import thinking, tool_use

WORDS = " ".join(map(str, range(60)))


@pytest.fixture
def store(either_store):
    return either_store


@pytest.fixture
def gate():
    yield (made := Gate())
    made.opened.set()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as made:
        yield made


@pytest.fixture(params=["here", "elsewhere"])
def pair(request, make_agent, gate):
    """The writer's session, and the same one as someone else has it."""
    agent = make_agent(tools=[gate.wait, Tool(lambda: "Ran", name="guarded", approval=True)])
    return agent.session("s"), (agent if request.param == "here" else make_agent()).session("s")


def outline(events):
    shown = [(e.type, e.round) for e in events if e.type not in ("notice", "tool_input")]
    return list(dict.fromkeys(shown))


@pytest.mark.parametrize("way", ["send", "stream"])
def test_follower_gets_each_piece_once_whenever_it_joins(endpoint, pair, gate, pool, way):
    writer, other = pair
    endpoint.reply(thinking("Hm."), WORDS, tool_use("wait"), delta_delay=0.01).reply(
        WORDS, delta_delay=0.01
    )
    gate.opened.set()
    turn = pool.submit(
        lambda: (
            getattr(writer, way)("Hi", request_id="r")
            if way == "send"
            else list(writer.stream("Hi", request_id="r"))
        )
    )
    endpoint.wait_for_request()
    followers = []
    while not turn.done():
        followers.append(pool.submit(lambda: list(other.follow("r"))))
        threading.Event().wait(0.06)
    seen = [each.result() for each in followers] + [list(other.follow("r"))]

    for events in seen:
        assert "".join(e.text for e in events if e.type == "text") == WORDS * 2
        assert outline(events) == outline(turn.result() if way == "stream" else seen[-1])
        assert [e.type for e in events].count("tool_result") == 1
        assert {e.block for e in events if e.type == "text" and e.round == 1} == {1}
        assert events[-1].reply.text == WORDS
    assert list(other.follow()) == list(other.follow("unknown")) == []


def test_follower_sees_a_round_that_is_not_stored_yet(endpoint, pair, pool):
    writer, other = pair
    endpoint.reply("Half", fault="stall", at="content_block_stop")
    turn = pool.submit(writer.send, "Hi")
    assert endpoint.wait_for_request().waiting.wait(60)

    events = other.follow()
    assert [getattr(each, "text", each.type) for each in islice(events, 2)] == [
        "round_start",
        "Half",
    ]
    with pytest.raises(SessionBusy) as busy:
        other.send("Me too")
    assert busy.value.request_id and other.status == "running"
    assert other.cancel()

    for wait in (turn.result, lambda: list(events)):
        with pytest.raises(ProviderRequestCancelled):
            wait()
    assert (other.status, other.cancel()) == ("stopped", False)


def test_follower_is_told_to_discard_before_a_round_is_asked_again(endpoint, pair, pool):
    writer, other = pair
    endpoint.reply(WORDS, fault="error", at="content_block_stop", delta_delay=0.02).reply("Whole")
    pool.submit(writer.send, "Hi")
    endpoint.wait_for_request()

    events = list(other.follow())

    assert text_of(events) == "Whole"
    assert [each.type for each in events].count("round_start") == 1
    assert other.status == "idle"


def test_follower_that_never_reads_holds_nothing_up_and_catches_up(endpoint, pair, gate):
    writer, other = pair
    for number in range(6):
        endpoint.reply(f"{number}", tool_use("wait" if not number else f"none{number}"))
    endpoint.reply("End")
    stream = writer.stream("Hi")
    assert gate.entered.wait(60)
    first = next(events := other.follow())

    gate.opened.set()

    assert text_of(stream) == text_of([first, *events]) == "012345End"


def test_follower_raises_the_turns_error_even_later(endpoint, pair):
    writer, other = pair
    endpoint.fail(403, "permission_error", "No").reply("Ok")
    with pytest.raises(ProviderError):
        writer.send("Hi", request_id="r")
    assert other.status == "failed"
    writer.send("Other")

    with pytest.raises(ProviderError, match="No") as caught:
        list(other.follow("r"))
    assert (caught.value.category, caught.value.status) == ("permission", 403)


def test_follower_of_a_dead_writer_raises(endpoint, make_agent):
    endpoint.reply("Before", tool_use("die"))
    killed_in(lambda: make_agent(tools=[die]).session("s").send("Hi"))
    agent, events = make_agent(), []

    with pytest.raises(TurnInterrupted):
        events.extend(agent.session("s").follow())

    assert text_of(events) == "Before"
    assert [each["id"] for each in agent.sessions.list(status="interrupted")] == ["s"]
    assert (agent.sessions.list(status="running"), agent.session("s").steer("Hi")) == ([], False)


async def test_async_follower_elsewhere_gets_progress(endpoint, make_agent, gate):
    def build(context: ToolContext):
        context.emit({"done": 0.5})
        return gate.wait()

    endpoint.reply(tool_use("build")).reply("Ok")
    stream = make_agent(tools=[build]).session("s").stream("Hi")
    assert gate.entered.wait(60)
    data = []

    async for event in (await make_agent().asession("s")).afollow():
        if event.type == "progress":
            data.append(event.data)
            gate.opened.set()

    assert (data, event.reply.text, text_of(stream)) == ([{"done": 0.5}], "Ok", "Ok")


def test_steering_reaches_the_next_request_and_no_later_call_starts(endpoint, make_agent, gate):
    writer = make_agent(tools=[Tool(gate.wait, sequential=True)]).session("s")
    endpoint.reply(tool_use("wait"), tool_use("wait")).reply("Stopped.")
    stream = writer.stream("Hi")
    assert gate.entered.wait(60)

    assert make_agent().session("s").steer("Stop!")
    gate.opened.set()

    assert (text_of(stream), gate.runs, writer.undelivered) == ("Stopped.", 1, [])
    assert "Not run" in results_in(endpoint.bodies[1])[1]["content"]
    assert endpoint.bodies[1]["messages"][-1]["content"][-1]["text"] == "Stop!"
    assert_append_only(endpoint.bodies)
    assert not writer.steer("Too late")


@pytest.mark.parametrize("last", ["Done.", tool_use("guarded")], ids=["answer", "pause"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_turn_neither_ends_nor_pauses_while_words_wait(endpoint, make_agent, last, in_memory):
    words = ["Also this"]

    class Late:
        async def wrap_turn(self, context, proceed):
            await proceed()
            assert not words or await session.asteer(words.pop())

    agent = make_agent(hooks=[Late()], tools=[Tool(die, name="guarded", approval=True)])
    session = agent.session(None if in_memory else "s")
    endpoint.reply(last).reply("That too.")

    assert (session.send("Hi").text, session.pending) == ("That too.", [])


def test_words_that_a_cancel_cut_off_are_kept_from_the_next_turn(endpoint, pair, gate):
    writer, other = pair
    endpoint.reply(tool_use("wait")).reply("New.")
    with writer.stream("Hi"):
        assert gate.entered.wait(60) and other.steer("Stop!")
        with pytest.raises(ConfigError, match="limited"):
            other.steer("x" * 2**21)

    assert other.undelivered == ["Stop!"]
    writer.send("Other")
    assert b"Stop!" not in endpoint.requests[1].data
    assert (other.take_undelivered(), other.undelivered) == (["Stop!"], [])


def test_decision_made_while_another_call_runs_is_not_lost(endpoint, pair, gate):
    writer, other = pair
    endpoint.reply(tool_use("wait"), tool_use("guarded", id="toolu_2")).reply("Both.")
    stream = writer.stream("Hi")
    assert gate.entered.wait(60)

    other.decide("toolu_2", True)
    gate.opened.set()

    assert text_of(stream) == "Both."
    assert results_in(endpoint.bodies[1])[1]["content"] == "Ran"


def test_cancel_ends_a_pause(endpoint, pair):
    writer, other = pair
    endpoint.reply(tool_use("guarded"))
    writer.send("Hi", request_id="r")
    assert [e.type for e in other.follow("r")][-2:] == ["approval", "done"]

    assert (other.cancel(), writer.pending, writer.status) == (True, [], "stopped")


def test_drain_stops_at_the_round_boundary(endpoint, make_agent, gate, pool):
    agent = make_agent(tools=[gate.wait])
    endpoint.reply(tool_use("wait")).reply("Ok")
    turn = pool.submit(agent.session("s").send, "Hi")
    assert gate.entered.wait(60)

    closing = pool.submit(agent.close, drain=True)
    wait_until(closing.running)
    threading.Timer(0.2, gate.opened.set).start()

    with pytest.raises(TurnInterrupted):
        turn.result()
    session = make_agent().session("s")
    assert (session.status, session.resume().text) == ("interrupted", "Ok")
    assert results_in(endpoint.bodies[1])[0]["content"] == "Through."


def test_resume_delivers_words_that_came_after_the_answer(endpoint, make_agent):
    class Late:
        async def wrap_turn(self, context, proceed):
            await proceed()
            await session.asteer("Also this")
            raise PermissionError

    session = make_agent(hooks=[Late()]).session("s")
    endpoint.reply("Done.").reply("That too.")
    with pytest.raises(PermissionError):
        session.send("Hi")

    assert make_agent().session("s").resume().text == "That too."
    assert session.undelivered == []


@pytest.mark.parametrize("either_store", ["sqlite"], indirect=True)
def test_follower_misses_nothing_when_the_store_loses_live_events(endpoint, make_agent, store):
    """As PostgreSQL does when it crashes, since they are not logged."""
    writer, reader = make_agent().session("s"), make_agent().session("s")
    with closing(sqlite3.connect(store)) as connection:
        connection.execute(
            "CREATE TRIGGER loss BEFORE INSERT ON turnkeep_live WHEN new.number = 2"
            " BEGIN SELECT RAISE(IGNORE); END"
        )
    endpoint.reply(WORDS, delta_size=3, delta_delay=0.01)
    writer.stream("Count", detach=True, request_id="turn")
    wait_until(lambda: endpoint.requests)

    assert text_of(reader.follow("turn")) == WORDS


def test_call_that_is_allowed_does_not_wait_for_a_slow_one_beside_it(pair, gate, endpoint):
    writer, other = pair
    endpoint.reply(tool_use("wait"), tool_use("guarded", id="c")).reply("Done.")
    stream = writer.stream("Hi")
    gate.entered.wait()
    other.decide("c", True)

    assert other.pending == []
    with pytest.raises(ConfigError):
        other.decide("c", False)
    assert next(each for each in stream if each.type == "tool_result").call_id == "c"
    gate.opened.set()
    assert [*stream][-1].reply.text == "Done."


def test_cancel_of_a_running_turn_leaves_nothing_to_approve(pair, gate, endpoint):
    writer, other = pair
    endpoint.reply(tool_use("wait"), tool_use("guarded"))
    stream = writer.stream("Hi")
    gate.entered.wait()
    other.cancel()
    with pytest.raises(ProviderRequestCancelled):
        list(stream)

    assert (other.status, other.pending) == ("stopped", [])


def test_outside_result_that_was_accepted_outlives_a_cancel(make_agent, gate, endpoint):
    endpoint.reply(tool_use("wait"), tool_use("pay", id="c")).reply("Done.")
    session = make_agent(tools=[gate.wait, Tool(name="pay")]).session("s")
    stream = session.stream("Hi")
    gate.entered.wait()
    session.answer("c", "Receipt 42")
    stream.close()
    session.send("Next")

    assert str(endpoint.requests[-1].body).count("Receipt 42") == 1


def test_progress_that_json_cannot_hold_does_not_silence_followers(make_agent, gate, endpoint):
    def report(context: ToolContext):
        context.emit("caf\udce9")
        context.emit({"key": key})
        return gate.wait()

    key = "sk-ant-0123456789abcdefghij"
    endpoint.reply(tool_use("report")).reply("Done.")
    stream = make_agent(tools=[report], api_key=key).session("s").stream("Hi")
    gate.entered.wait()
    events = make_agent().session("s").follow()
    odd, redacted = islice((each.data for each in events if each.type == "progress"), 2)
    stream.close()

    assert "caf" in odd
    assert key not in redacted["key"]


def test_words_given_to_a_paused_turn_leak_no_key(make_agent, endpoint):
    key = "sk-ant-0123456789abcdefghij"
    endpoint.reply(tool_use("guarded", id="c")).reply("Done.")
    agent = make_agent(tools=[Tool(lambda: 1, name="guarded", approval=True)], api_key=key)
    session = agent.session("s")
    session.send("Hi")
    session.decide("c", False, f"Not with {key}")
    session.resume(instructions=f"Never say {key} \ud800")

    assert key not in str(endpoint.requests[-1].body) + agent.sessions.export("s")
