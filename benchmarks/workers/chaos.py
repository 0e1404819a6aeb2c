"""Submitted turns, with tools, approvals and followers, while their workers are killed.

There is also one rolling deploy and, on PostgreSQL, one crash of the server. Exits with 1 if
anything was harmed.
"""

import asyncio
import json
import logging
import os
import random
import sys
import time
from collections import Counter, defaultdict
from urllib.parse import urlsplit

import click

from benchmarks.store.harness import Ledger, is_allowed, place_in_turn
from benchmarks.workers import machines
from turnkeep import Agent, Tool, TurnkeepError
from turnkeep.testing import Script, ScriptedEndpoint, tool_use

TURNS_A_SESSION = 4
PATIENCE_SECONDS = 120
CUT_SECONDS = 25  # Longer than a lease.
HARMS = (
    "unfinished",
    "failed",
    "wrong_history",
    "wrong_follower",
    "run_again",
    "run_unapproved",
    "lost_by_a_live_worker",
    "refused",
    "bad_exits",
)


def tools_of(prompt):
    """The calls of each round."""
    return random.Random(prompt).choices([["work"], ["work", "work"], ["work", "pay"]], k=2)


def respond(request):
    """No two replies have the same text, so a follower that mixes two attempts is found out."""
    prompt, done = place_in_turn(request)
    rounds, words = tools_of(prompt), f"{prompt} {os.urandom(16).hex()}"
    names = rounds[done] if done < len(rounds) else []
    calls = [tool_use(name, {"job": f"{prompt}/{done}/{at}"}) for at, name in enumerate(names)]
    return Script([words, *calls], delta_size=16, delta_delay=0.03)


def work(options, folder, ports=None):
    logging.basicConfig(filename=folder / "log", format="%(asctime)s %(process)d %(message)s")
    if ports:
        machines.move_to_another_host()
        machines.move_to_another_network(ports)
    effects = Ledger(folder / "effects")

    def tool(name, **more):
        async def run(job: str) -> str:
            """Do a job that must not be done twice."""
            await asyncio.sleep(random.random() / 20)
            effects.add(f"{job} {name} {os.getpid()}")
            await asyncio.sleep(random.random() / 20)
            return f"Did {job}"

        return Tool(run, name=name, **more)

    Agent(tools=[tool("work"), tool("pay", approval=True)], **options).work(concurrency=16)


# The clients


class Clients:
    """Two agents, which share nothing but the store: one asks and decides, and one looks on."""

    def __init__(self, options, folder):
        self.asker, self.onlooker = Agent(**options), Agent(**options)
        self.notes = Ledger(folder / "notes")

    async def run(self, sessions, at_once):
        waiting = list(range(sessions))

        async def lane():
            while waiting:
                await self.converse(f"s{waiting.pop()}")

        await asyncio.gather(*(lane() for _ in range(at_once)))

    async def converse(self, name):
        session, ahead = await self.asker.asession(name), []
        for number in range(TURNS_A_SESSION):
            ahead.append(prompt := f"{name}-{number}")
            await session.asubmit(prompt, request_id=prompt)
            # The next one queues behind it, unless that could deny an approval.
            if number == TURNS_A_SESSION - 1 or any("pay" in each for each in tools_of(prompt)):
                while ahead:
                    await self.see_through(session, ahead.pop(0))

    async def see_through(self, session, turn):
        try:
            while True:
                reply, _ = await asyncio.gather(
                    self.follow(session, turn), self.look_on(session.id, turn)
                )
                if reply.stop_reason != "approval":
                    break
                for call in await session.apending():
                    await session.adecide(call.call_id, is_allowed(call.input["job"]))
                    self.note("decisions")
        except TurnkeepError as error:
            self.note("failed", turn, repr(error))
        self.note("turns")

    async def look_on(self, name, turn):
        await asyncio.sleep(random.random())
        await self.follow(await self.onlooker.asession(name), turn)

    async def follow(self, session, turn):
        texts, results, reply = defaultdict(str), [], None
        async for event in session.afollow(turn):
            match event.type:
                case "text":
                    texts[event.round] += event.text
                case "discard":
                    texts.pop(event.round, None)
                    self.note("discards")
                case "tool_result":
                    results.append(event.content)
                case "done":
                    reply = event.reply
        if reply is None:
            raise TurnkeepError("A follower got no `done`.")
        stored = messages_of(turn, await session.amessages())
        seen = [*texts.values()], sorted(results)
        if seen != (said_by("assistant", stored), sorted(said_by("tool", stored))):
            self.note("wrong_follower", turn, seen, [each["content"] for each in stored])
        self.note("followers")
        return reply

    def note(self, *words):
        self.notes.add(" ".join(map(str, words)))


def be_clients(options, folder, sessions, at_once):
    logging.getLogger("psycopg").setLevel(logging.ERROR)
    asyncio.run(Clients(options, folder).run(sessions, at_once))


def messages_of(turn, messages):
    found, prompt = [], None
    for message in messages:
        prompt = message["content"] if message["role"] == "user" else prompt
        found += [message] if prompt == turn else []
    return found


def said_by(role, messages):
    return [each["content"] for each in messages if each["role"] == role]


# The trouble


class Fleet:
    def __init__(self, options, folder, size):
        self.options, self.folder = options, folder
        self.workers = [self.start() for _ in range(size)]
        self.found = Counter()
        self.victims = set()
        """The workers that may have lost a call's result."""

    def start(self, *more):
        return machines.start(work, self.options, self.folder, *more)

    def kill_one(self):
        victim = self.workers.pop(random.randrange(len(self.workers)))
        victim.kill()
        victim.join()
        self.found.update(kills=1, bad_exits=int(victim.exitcode != -9))
        self.victims.add(victim.pid)
        self.workers.append(self.start())

    def deploy(self):
        for _ in range(len(self.workers)):
            self.workers.append(self.start())
            time.sleep(2)
            self.stop(self.workers.pop(0))

    def stop(self, worker):
        worker.terminate()
        worker.join(PATIENCE_SECONDS)
        self.found.update(drained=1, bad_exits=int(worker.exitcode != 0))

    def partition(self):
        """A further worker loses the database in mid-work, while it still reaches the model."""
        ports = [urlsplit(self.options[key]).port for key in ("store", "base_url")]
        effects, worker = Ledger(self.folder / "effects"), self.start(ports)

        def wait_until_busy():
            start, deadline = len(effects.lines()), time.monotonic() + PATIENCE_SECONDS
            while sum(each.endswith(f" {worker.pid}") for each in effects.lines()[start:]) < 5:
                if time.monotonic() > deadline:
                    raise click.ClickException("The worker on another network takes no turns.")
                time.sleep(0.02)

        wait_until_busy()
        with machines.cut_off(worker, ports[0]):
            time.sleep(CUT_SECONDS)
        wait_until_busy()
        self.stop(worker)
        self.victims.add(worker.pid)
        self.found.update(partitions=1)

    def disturb(self, clients, progress, plan, every):
        """`plan` is what else happens, by the share of turns that are over."""
        last, since = 0, time.monotonic()
        while clients.is_alive() and time.monotonic() - since < PATIENCE_SECONDS:
            clients.join(every * random.uniform(0.5, 1.5))
            # On a busy machine, kills by the clock alone would leave no worker time to start.
            if (now := progress()) > last + 0.005:
                plan.pop(min(plan))() if plan and now >= min(plan) else self.kill_one()
                last, since = now, time.monotonic()
        if plan and clients.exitcode == 0:
            raise click.ClickException("The turns were over too soon. Ask for more.")


# The verdict


def audit(agent, sessions, effects, victims):
    found, runs = Counter(), defaultdict(list)
    for job, tool, pid in map(str.split, effects):
        runs[job].append(int(pid))
        found.update(effects=1, run_again=int(len(runs[job]) > 1))
        found["run_unapproved"] += tool == "pay" and not is_allowed(job)
    for name in (f"s{number}" for number in range(sessions)):
        session = agent.session(name)
        messages, prompts = session.messages, [f"{name}-{n}" for n in range(TURNS_A_SESSION)]
        if session.status != "idle" or said_by("user", messages) != prompts:
            found["unfinished"] += 1
            click.echo(f"{name} is {session.status} after {said_by('user', messages)}", err=True)
            continue
        for prompt in prompts:
            found.update(verdicts(prompt, messages_of(prompt, messages), runs, victims))
    return found


def verdicts(prompt, messages, runs, victims):
    rounds = tools_of(prompt)
    roles = [role for names in rounds for role in ["assistant", *["tool"] * len(names)]]
    if [each["role"] for each in messages] != ["user", *roles, "assistant"]:
        yield "wrong_history"
        return
    calls = [(f"{prompt}/{n}/{at}", t) for n, ts in enumerate(rounds) for at, t in enumerate(ts)]
    for (job, tool), result in zip(calls, said_by("tool", messages), strict=True):
        if "is unknown" in result:
            yield "unknown_outcomes"
            yield from ("lost_by_a_live_worker" for pid in runs[job] if pid not in victims)
        elif tool == "pay" and not is_allowed(job):
            yield "denials" if "denied" in result else "wrong_history"
        elif result != f"Did {job}" or not runs[job]:
            click.echo(f"{job}: {result}", err=True)
            yield "wrong_history"


@click.command(help=__doc__)
@machines.store_option
@click.option("--turns", default=2000, show_default=True)
@click.option("--workers", type=int, help="By default 4 on PostgreSQL and 2 on SQLite.")
@click.option("--at-once", default=32, show_default=True, help="Sessions in progress.")
@click.option("--every", default=3.0, show_default=True, help="Seconds between kills.")
@click.option(
    "--partition", is_flag=True, help="Also cut a worker off from PostgreSQL. Needs root."
)
def main(kind, turns, workers, at_once, every, partition):
    if partition and kind != "postgres":
        raise click.UsageError("Only PostgreSQL is reached over a network.")
    sessions, began = turns // TURNS_A_SESSION, time.monotonic()
    with ScriptedEndpoint() as endpoint, machines.cluster(kind) as (store, folder, restart):
        endpoint.cautious, endpoint.responder = True, respond
        options, notes = (
            {"name": "chaos", "store": store, **endpoint.config},
            Ledger(folder / "notes"),
        )
        fleet = Fleet(options, folder, workers or (4 if kind == "postgres" else 2))
        plan = {0.02: partition and fleet.partition, 0.4: fleet.deploy, 0.7: restart}
        plan = {share: action for share, action in plan.items() if action}
        clients = machines.start(be_clients, options, folder, sessions, at_once)
        fleet.disturb(clients, lambda: notes.lines().count("turns") / turns, plan, every)
        found = fleet.found
        found.update(bad_exits=int(clients.exitcode != 0), refused=len(endpoint.refusals))
        found.update(line.split()[0] for line in notes.lines())
        with Agent(**options) as agent:
            found += audit(agent, sessions, Ledger(folder / "effects").lines(), fleet.victims)
        harm = {each: found.pop(each, 0) for each in HARMS}
        if any(harm.values()):
            details = [each for each in notes.lines() if " " in each]
            click.echo("\n".join([*Ledger(folder / "log").lines(), *details]), err=True)
    click.echo(json.dumps({**found, "seconds": round(time.monotonic() - began)}))
    click.echo(json.dumps(harm))
    sys.exit(any(harm.values()))


if __name__ == "__main__":
    main()
