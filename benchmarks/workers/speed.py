"""How quickly workers and followers react, and what they cost. Name the measures, or get all.

Exits with 1 if a goal is missed. Times are wall-clock, so each line has the load average.
"""

import asyncio
import json
import os
import random
import statistics
import sys
import time
from contextlib import aclosing

import click
import psutil

from benchmarks.store.harness import Ledger, place_in_turn
from benchmarks.workers import machines
from turnkeep import Agent, Tool
from turnkeep.testing import Script, ScriptedEndpoint, tool_use

DELTAS, DELTA_SECONDS = 300, 0.01
STORED_SESSIONS, IDLE_SECONDS = 100_000, 20


def respond(request):
    prompt, done = place_in_turn(request)
    if prompt == "long":
        return Script(["word " * DELTAS], delta_size=5, delta_delay=DELTA_SECONDS, header_delay=0.5)
    return Script([tool_use("hang")] if prompt == "hang" and not done else ["Done"])


def work(options, folder, is_remote, ready):
    """It notes when each turn starts. The monotonic clock is the same in every process."""
    if is_remote:
        machines.move_to_another_host()
    starts = Ledger(folder / "starts")

    class Stopwatch:
        async def wrap_turn(self, context, proceed):
            starts.add(time.monotonic())
            return await proceed()

    async def hang() -> None:
        """Never return."""
        await asyncio.Event().wait()

    agent = Agent(tools=[Tool(hang)], hooks=[Stopwatch()], **options)
    agent.session(f"warm-{os.getpid()}").send("Hi")
    ready.set()
    agent.work()


def warm_worker(options, folder, is_remote=False):
    worker = machines.start(work, options, folder, is_remote, ready := machines.processes.Event())
    if not ready.wait(120):
        raise click.ClickException("A worker did not start.")
    return worker


def finish(session, request_id):
    *_, done = session.follow(request_id)
    assert done.reply.text == "Done"


def last_start(folder):
    return float(Ledger(folder / "starts").lines()[-1])


def stop(process):
    process.kill()
    process.join()


def pick_up(agent, options, folder):
    """From the call of `submit` until the turn starts in an idle worker, its prompt stored."""
    worker, times = warm_worker(options, folder), []
    for number in range(60):
        session = agent.session(f"pick-up-{number}")
        time.sleep(random.random() / 10)
        began = time.monotonic()
        finish(session, session.submit("Hi"))
        times.append((last_start(folder) - began) * 1000)
    stop(worker)
    yield "pick-up, median ms", statistics.median(times), by_store(options, 20, 100)


def take_over(agent, options, folder):
    """From `kill -9` in mid-tool until the turn starts in another worker."""
    hosts = [("same host", False, 5, 2), ("another host", True, 1, 20)]
    for where, is_remote, runs, goal in hosts[: by_store(options, 2, 1)]:
        times = []
        for _ in range(runs):
            victim = warm_worker(options, folder, is_remote=is_remote)
            session = agent.session(f"take-over-{victim.pid}")
            request_id = session.submit("hang")
            next(each for each in session.follow(request_id) if each.type == "tool_call")
            heir = warm_worker(options, folder)
            time.sleep(random.random())
            began = time.monotonic()
            stop(victim)
            finish(session, request_id)
            times.append(last_start(folder) - began)
            stop(heir)
        yield f"take-over on {where}, worst of {runs} in s", max(times), goal


def idle(agent, options, folder):
    """The worker's own CPU, with a store full of sessions."""
    worker = warm_worker(options, folder)
    multiply(options["store"], f"warm-{worker.pid}", STORED_SESSIONS)
    time.sleep(1)
    before = cpu_seconds(worker)
    time.sleep(IDLE_SECONDS)
    yield "idle worker, % of a core", (cpu_seconds(worker) - before) / IDLE_SECONDS * 100, 1
    stop(worker)


def multiply(store, session_id, copies):
    """Forks of one session, made in one statement, since making each would take minutes."""
    import sqlite3

    import psycopg

    with (psycopg if "://" in store else sqlite3).connect(store) as connection:
        described = connection.execute("SELECT * FROM turnkeep_sessions LIMIT 0").description
        names = [each[0] for each in described]
        values = [f"{name} || n" if name in ("id", "key") else name for name in names]
        connection.execute(
            f"INSERT INTO turnkeep_sessions WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL"
            f" SELECT n + 1 FROM numbers WHERE n < {copies}) SELECT {', '.join(values)}"
            f" FROM turnkeep_sessions, numbers WHERE id = '{session_id}'"
        )


def cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def write(options, pipe):
    """For each session named, streams a long reply. Tells when each piece came, and its CPU."""

    async def serve():
        agent = Agent(**options)
        while name := await asyncio.to_thread(pipe.recv):
            times, before = [], time.process_time()
            async for event in (await agent.asession(name)).astream("long", request_id=name):
                if event.type == "round_start":
                    pipe.send(None)
                elif event.type == "text":
                    times.append(time.monotonic())
            pipe.send((times, time.process_time() - before))

    asyncio.run(serve())


def followed_turn(agent, pipe, followers):
    """The delay of each piece to each follower here, and the writer's CPU."""
    pipe.send(name := os.urandom(8).hex())
    pipe.recv()

    async def follow():
        times = []
        async with aclosing((await agent.asession(name)).afollow(name)) as events:
            async for event in events:
                if event.type == "text":
                    times += [time.monotonic()] * event.text.count(" ")
        return times

    async def follow_together():
        return await asyncio.gather(*(follow() for _ in range(followers)))

    arrivals, (sent, cpu) = asyncio.run(follow_together()), pipe.recv()
    return [b - a for times in arrivals for a, b in zip(sent, times, strict=True)], cpu


def following(agent, options, folder):
    """A writer streams 100 pieces a second, to followers in another process."""
    pipe, theirs = machines.processes.Pipe()
    writer = machines.start(write, options, theirs)
    followed_turn(agent, pipe, 1)
    one, many = zip(
        *([followed_turn(agent, pipe, n) for n in (1, 100)] for _ in range(3)), strict=True
    )
    stop(writer)
    delays = [delay * 1000 for delays, _ in one for delay in delays]
    slowest = statistics.quantiles(delays, n=100)[-1]
    yield "delta to follower, 99th percentile in ms", slowest, by_store(options, 100, 150)
    costs = [statistics.median(cpu for _, cpu in runs) for runs in (many, one)]
    yield "writer's CPU, 100 followers against 1", costs[0] / costs[1], 1.2


def by_store(options, on_postgres, on_sqlite):
    return on_postgres if "://" in options["store"] else on_sqlite


MEASURES = {each.__name__: each for each in (pick_up, following, take_over, idle)}


@click.command(help=__doc__)
@machines.store_option
@click.argument("names", nargs=-1, type=click.Choice(MEASURES))
def main(kind, names):
    has_missed = False
    with ScriptedEndpoint() as endpoint, machines.cluster(kind) as (store, folder, _):
        endpoint.responder = respond
        options = {"name": "bench", "store": store, **endpoint.config}
        with Agent(**options) as agent:
            for name in names or MEASURES:
                for what, value, goal in MEASURES[name](agent, options, folder):
                    has_missed |= value >= goal
                    load = round(os.getloadavg()[0], 1)
                    click.echo(json.dumps({what: round(value, 2), "goal": goal, "load": load}))
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
