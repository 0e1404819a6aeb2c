import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import results_in, within_rounds

from turnkeep import ProviderRequestCancelled, SessionBusy, Tool
from turnkeep.store.database import Database
from turnkeep.testing import tool_use

PHASES = {
    "headers": lambda endpoint: endpoint.reply("Late", header_delay=600),
    "silence": lambda endpoint: endpoint.reply("Half an answer", fault="stall", at="message_delta"),
}


def stalled(endpoint, number=1):
    request = endpoint.wait_for_request(number)
    assert request.waiting.wait(30)
    return request


@pytest.mark.parametrize("phase", PHASES)
def test_cancel_from_another_thread_closes_the_socket(endpoint, make_agent, streaming, phase):
    agent = make_agent(streaming=streaming)
    session = agent.session("s")
    PHASES[phase](endpoint).reply("Fine")

    with ThreadPoolExecutor() as pool:
        turn = pool.submit(session.send, "Hi", request_id="r1")
        request = stalled(endpoint)
        assert agent.cancel("r1")
        with pytest.raises(ProviderRequestCancelled):
            turn.result()

    assert request.hung_up.wait(30)
    assert not agent.cancel("r1")
    assert [message["role"] for message in session.native_messages] == ["user"]
    assert session.send("Again").text == "Fine"


def test_cancel_ends_a_back_off(endpoint, session):
    endpoint.fail(429, "rate_limit_error", retry_after="55").reply("Unreached")

    with session.stream("Hi") as stream, pytest.raises(ProviderRequestCancelled):
        for event in within_rounds(stream):
            assert event.kind == "retry"
            stream.cancel()

    assert len(endpoint.requests) == 1


def test_partial_output_is_kept_for_display_and_never_sent(endpoint, session):
    endpoint.reply("Half", fault="stall", at="content_block_stop").reply("Fine")

    with session.stream("Hi") as stream:
        next(within_rounds(stream))
    session.send("Again")

    partial = session.messages[1]
    assert (partial["content"], partial["metadata"]["stop_reason"]) == ("Half", "cancelled")
    assert b"Half" not in endpoint.requests[-1].data


def test_dropping_a_stream_cancels_it(endpoint, make_agent):
    agent = make_agent()
    PHASES["silence"](endpoint).reply("Fine")

    for _ in agent.session("s").stream("Hi"):
        break

    assert agent.session("s").send("Again").text == "Fine"
    assert endpoint.requests[0].hung_up.wait(30)


def test_new_turn_on_the_session_object_cancels_its_stream(endpoint, session):
    PHASES["silence"](endpoint).reply("Fine")
    stream = session.stream("Hi")
    next(stream)

    assert session.send("Again").text == "Fine"
    with pytest.raises(ProviderRequestCancelled):
        list(stream)


def test_turn_cancelled_at_once_keeps_its_prompt(endpoint, session):
    PHASES["headers"](endpoint)

    session.stream("Hi").close()

    assert [message["content"] for message in session.messages] == ["Hi"]


def test_second_writer_is_refused_and_disturbs_nothing(endpoint, make_session):
    PHASES["silence"](endpoint)

    with (first := make_session()).stream("First") as stream:
        next(stream)
        with pytest.raises(SessionBusy):
            make_session().send("Second")

    assert [m["content"] for m in first.messages if m["role"] == "user"] == ["First"]


async def test_cancelling_the_task_cancels_the_turn_and_leaves_no_task(endpoint, session):
    PHASES["silence"](endpoint).reply("Fine")
    task = asyncio.create_task(session.asend("Hi"))
    request = await asyncio.to_thread(stalled, endpoint)

    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task

    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert await asyncio.to_thread(request.hung_up.wait, 30)
    assert (await session.asend("Again")).text == "Fine"


async def test_leaving_an_async_stream_cancels_it(endpoint, session):
    PHASES["silence"](endpoint)

    async with session.astream("Hi") as stream:
        await anext(stream)

    assert await asyncio.to_thread(endpoint.requests[0].hung_up.wait, 30)


def test_cancel_during_the_second_of_three_calls_gives_each_one_result(endpoint, make_session):
    running, release = threading.Event(), threading.Event()

    def step(n: int) -> str:
        if n == 2:
            running.set()
            release.wait()
        return f"did {n}"

    session = make_session(tools=[Tool(step, sequential=True)])
    endpoint.reply(*[tool_use("step", {"n": n}) for n in (1, 2, 3)]).reply("Fine")

    with session.stream("Go"):
        assert running.wait(30)
    release.set()
    session.send("Stop")

    first, second, third = (result["content"] for result in results_in(endpoint.bodies[-1]))
    assert (first, "unknown" in second, "did not run" in third) == ("did 1", True, True)


def test_detached_turn_finishes_without_its_reader(endpoint, make_agent):
    endpoint.reply("All of it", delta_delay=0.02, delta_size=1)

    with make_agent() as agent, agent.session("s").stream("Hi", detach=True) as stream:
        next(stream)

    assert agent.session("s").messages[-1]["content"] == "All of it"


async def test_reading_a_session_while_its_turn_is_cancelled_does_not_deadlock(
    endpoint, make_agent, monkeypatch
):
    PHASES["silence"](endpoint)
    agent, gate, run = make_agent(), threading.Event(), Database.run
    session = agent.session("s")
    stream = session.astream("Hi")
    await anext(stream)
    monkeypatch.setattr(Database, "run", lambda *a, **k: gate.wait() and run(*a, **k))
    held = asyncio.create_task(agent.asession("other"))  # It takes the store's one thread.
    reading = asyncio.create_task(session.amessages())
    await asyncio.sleep(0)

    stream.cancel()
    gate.set()

    assert (await asyncio.wait_for(reading, 30))[0]["content"] == "Hi"
    await held
