"""Promise 5: each way to cancel, in each phase, stops the turn and leaves nothing behind."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from reliability.phases import PATIENCE, PHASES, eventually, sockets_to
from support import get_weather, results_in

from turnkeep import ProviderRequestCancelled, SessionBusy, Tool
from turnkeep.testing import Script, tool_use
from turnkeep.util.sync_loop import background_loop

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")


def from_a_thread(agent, session, phase):
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(session.send, "Hi", request_id="r1", **phase.options)
        assert phase.reached()
        assert agent.cancel("r1")
        with pytest.raises(ProviderRequestCancelled):
            turn.result()
    assert phase.let_go()


def by_cancelling_the_task(agent, session, phase):
    async def main():
        turn = asyncio.create_task(session.asend("Hi", **phase.options))
        assert await asyncio.to_thread(phase.reached)
        turn.cancel()
        with pytest.raises(asyncio.CancelledError):
            await turn
        assert await asyncio.to_thread(phase.let_go)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


def by_ctrl_c(agent, session, phase):
    def press():
        assert phase.reached()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(press)
            session.send("Hi", **phase.options)
    finally:
        signal.signal(signal.SIGINT, before)
    assert phase.let_go()


def our_threads():
    """But for the loop of the sync API, which lasts as long as the process."""
    threads = threading.enumerate()
    return {t for t in threads if t.name.startswith("turnkeep") and t.name != "turnkeep-loop"}


@posix_only
@pytest.mark.parametrize("cancel", [from_a_thread, by_cancelling_the_task, by_ctrl_c])
@pytest.mark.parametrize("hold", PHASES)
def test_cancel_leaves_nothing_behind_and_the_next_prompt_works(endpoint, make_agent, hold, cancel):
    threads, tasks = our_threads(), asyncio.all_tasks(background_loop())

    with hold(endpoint, make_agent) as (agent, phase):
        session = agent.session("s")
        cancel(agent, session, phase)

    endpoint.checks = agent.config["profile"] == "anthropic"
    endpoint.reply("Fine")
    assert session.send("Again").text == "Fine"
    assert [m["content"] for m in session.messages if m["role"] == "user"] == ["Hi", "Again"]
    agent.close()
    assert eventually(lambda: not sockets_to(endpoint.url))
    assert eventually(lambda: asyncio.all_tasks(background_loop()) <= tasks)
    assert eventually(lambda: our_threads() <= threads)


async def test_cancel_at_the_moment_of_a_timeout_is_not_lost(endpoint, make_agent):
    agent = make_agent()
    await agent.amodels()
    endpoint.reply("Late", header_delay=600).reply("Unreached")
    turn = asyncio.create_task(agent.session().asend("Hi", request_id="r1", timeout=1))
    await asyncio.to_thread(endpoint.wait_for_request)

    # On a busy loop, the cancel and the timeout come due in one pass.
    asyncio.get_running_loop().call_later(0, agent.cancel, "r1")
    time.sleep(1.1)

    with pytest.raises(ProviderRequestCancelled):
        await turn


async def test_cancel_at_each_pass_of_the_loop_runs_no_tool_twice(endpoint, make_agent):
    runs = []

    async def note(turn: int) -> str:
        runs.append(turn)
        await asyncio.sleep(0)
        return "noted"

    def respond(request):
        words = request.body["messages"][-1]["content"][-1].get("text", "")
        return Script([tool_use("note", {"turn": int(words)}) if words.isdigit() else "Done"])

    agent, endpoint.responder = make_agent(tools=[note]), respond
    for passes in range(100):
        session = agent.session()
        turn = asyncio.create_task(session.asend(str(passes)))
        for _ in range(passes):
            await asyncio.sleep(0)
            time.sleep(0.0002)  # Or the server's thread would hardly get its turn.
        turn.cancel()
        with suppress(asyncio.CancelledError):
            await turn
        assert (await session.asend("Go on")).text == "Done"

    assert len(runs) == len(set(runs))
    assert asyncio.all_tasks() == {asyncio.current_task()}


def test_result_that_was_finished_beside_a_running_call_is_kept(endpoint, make_session):
    async def hang() -> None:
        await asyncio.Event().wait()

    session = make_session(tools=[hang, get_weather])
    endpoint.reply(tool_use("hang"), tool_use("get_weather", {"city": "Oslo"})).reply("Fine")

    with session.stream("Go") as stream:
        next(event for event in stream if event.type == "tool_result")
    make_session(tools=[hang, get_weather]).send("Again")

    hung, finished = results_in(endpoint.bodies[-1])
    assert ("unknown" in hung["content"], finished["content"]) == (True, "18 °C in Oslo")


def test_async_tool_that_ignores_the_cancel_is_abandoned(endpoint, make_session):
    running, over = threading.Event(), threading.Event()

    async def stubborn() -> str:
        running.set()
        while not over.is_set():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)
        return "late"

    session = make_session(tools=[stubborn])
    endpoint.reply(tool_use("stubborn")).reply("Fine")

    with session.stream("Go"):
        assert running.wait(PATIENCE)
    over.set()
    session.send("Again")

    assert ["unknown" in result["content"] for result in results_in(endpoint.bodies[-1])] == [True]


def test_approver_that_swallows_the_cancel_does_not_keep_the_turn_going(endpoint, make_session):
    asked, runs = threading.Event(), []

    async def approve(_):
        asked.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return True

    tool = Tool(lambda: runs.append("ran"), name="pay", approval=True)
    endpoint.reply(tool_use("pay")).reply("Unreached")

    with make_session(tools=[tool], approve=approve).stream("Go"):
        assert asked.wait(PATIENCE)

    assert (runs, len(endpoint.requests)) == ([], 1)


async def test_sync_api_works_inside_a_running_loop(endpoint, make_session):
    session = make_session(tools=[get_weather])
    endpoint.reply(tool_use("get_weather", {"city": "Oslo"})).reply("Mild").reply("B").reply("C")

    assert session.send("Weather?").text == "Mild"
    assert (await session.asend("And?")).text == "B"
    assert list(session.stream("And?"))[-1].reply.text == "C"


@pytest.mark.timeout(30)
async def test_sync_turn_never_waits_for_the_loop_that_it_blocks(endpoint, session):
    endpoint.reply("Half", fault="stall", at="content_block_stop").reply("Fine")
    async for _ in session.astream("Hi"):
        break

    try:
        reply = session.send("Again")
    except SessionBusy:
        reply = await session.asend("Again")

    assert reply.text == "Fine"


def test_exit_raised_in_a_callback_does_not_end_the_sync_loop(endpoint):
    program = f"""
from turnkeep import Agent

def leave(*_):
    raise exit_

def work():
    1 / 0 if handler else leave()

for exit_ in (KeyboardInterrupt, SystemExit):
    for handler in (None, leave):
        session = Agent(tools=[work], on_tool_error=handler, **{endpoint.config!r}).session()
        try:
            session.send("Go")
        except exit_:
            pass
        print(session.send("Again").text)
"""
    endpoint.responder = lambda request: Script(
        ["Fine" if b"Again" in request.data or results_in(request.body) else tool_use("work")]
    )

    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=PATIENCE)

    assert done.stdout == b"Fine\n" * 4


@posix_only
def test_sync_api_works_after_a_fork_and_the_parents_turn_goes_on(endpoint, make_agent):
    agent = make_agent(tools=[get_weather])
    endpoint.reply("Warm").reply("Half", fault="stall", at="content_block_stop")
    endpoint.reply(tool_use("get_weather", {"city": "Oslo"})).reply("From the child").reply("Fine")
    agent.session("child").send("Hi")

    def child():
        with pytest.raises(SessionBusy):
            agent.session("parent").send("Intrude")
        agent.session("child").send("Weather?")

    with agent.session("parent").stream("Hi") as stream:
        next(stream)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(PATIENCE)

    assert process.exitcode == 0
    assert agent.session("child").messages[-1]["content"] == "From the child"
    assert agent.session("parent").send("Again").text == "Fine"


@posix_only
@pytest.mark.parametrize("is_async", [False, True])
async def test_child_forked_in_mid_stream_does_not_hold_the_socket_open(
    endpoint, session, is_async
):
    endpoint.reply("Half", fault="stall", at="content_block_stop")
    stream = session.astream("Hi") if is_async else session.stream("Hi")
    await anext(stream) if is_async else next(stream)
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[2 * PATIENCE])
    child.start()
    try:
        await stream.aclose() if is_async else stream.close()

        assert await asyncio.to_thread(endpoint.requests[0].hung_up.wait, PATIENCE)
    finally:
        child.kill()
        child.join()
