"""Workers `send` to the same sessions on PostgreSQL, while they and the server are killed.

It starts a server of its own. Exits with 1 if anything was lost, repeated or interleaved.
"""

import asyncio
import json
import logging
import os
import random
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.store.harness import (
    Ledger,
    forked,
    kill,
    throwaway_postgres,
    tool_using_model,
    work_tool,
)
from turnkeep import Agent, SessionBusy, StoreError

AT_ONCE = 4


async def serve(agent, ids, turns, answers, errors):
    """Every worker asks for every turn. The idempotency key must make that one turn."""
    waiting = random.sample(ids, len(ids))

    async def lane():
        while waiting:
            session_id = waiting.pop()
            try:
                session = await agent.asession(session_id)
                for prompt in (f"{session_id}-{turn}" for turn in range(turns)):
                    answers.add((await session.asend(prompt, idempotency_key=prompt)).text)
            except (SessionBusy, StoreError) as error:
                errors.add(error.category)
                waiting.insert(0, session_id)
                await asyncio.sleep(0.05)

    await asyncio.gather(*(lane() for _ in range(AT_ONCE)))


def is_whole(session, turns):
    """Each turn once and in order: its prompt, its call, that call's result, and its answer."""
    messages = session.messages
    if [m["role"] for m in messages] != ["user", "assistant", "tool", "assistant"] * turns:
        return False
    for turn in range(turns):
        prompt, call, result, answer = messages[turn * 4 : turn * 4 + 4]
        name, [made] = f"{session.id}-{turn}", call["metadata"]["tool_calls"]
        if not (
            (prompt["content"], answer["content"]) == (name, f"Answer to {name}")
            and (made["id"], made["input"]["job"])
            == (result["metadata"]["tool_call_id"], f"{name}/0/0")
            and (result["content"] == f"Did {name}/0/0" or "is unknown" in result["content"])
        ):
            return False
    return True


def disturb(start_worker, workers, kills, progress, restart):
    """Spread the kills over the work, with the restart halfway. Returns how many hit."""
    pids, hits = [start_worker() for _ in range(workers)], 0
    try:
        for number in range(kills):
            while progress() < (number + 1) / (kills + 2):
                time.sleep(0.02)
            hits += kill(pids.pop(random.randrange(workers)))
            pids.append(start_worker())
            if number == kills // 2:
                restart()
        while pids:
            if os.waitpid(pids.pop(), 0)[1]:
                raise click.ClickException("A worker failed by itself.")
    finally:
        for pid in pids:
            kill(pid)
    return hits


@click.command(help=__doc__)
@click.option("--workers", default=4, show_default=True)
@click.option("--sessions", default=200, show_default=True)
@click.option("--turns", default=3, show_default=True)
@click.option("--kills", default=20, show_default=True)
def main(workers, sessions, turns, kills):
    logging.getLogger("psycopg").setLevel(logging.ERROR)
    ids = [f"s{number}" for number in range(sessions)]
    with (
        TemporaryDirectory() as name,
        tool_using_model(1, 1) as endpoint,
        throwaway_postgres() as (store, restart),
    ):
        folder = Path(name)
        jobs, answers, errors = (Ledger(folder / each) for each in ("jobs", "answers", "errors"))
        with Agent(store=store, tools=[work_tool(jobs)], **endpoint.config) as agent:
            agent.session("warm").send("warm")
            hits = disturb(
                partial(forked, lambda: asyncio.run(serve(agent, ids, turns, answers, errors))),
                workers,
                kills,
                lambda: len(set(answers.lines())) / (sessions * turns),
                restart,
            )
            stored = [agent.session(each) for each in ids]
            texts = {m["content"] for session in stored for m in session.messages}
            harm = {
                "lost": len(set(answers.lines()) - texts),
                "interleaved": sum(not is_whole(session, turns) for session in stored),
                "run_again": len(jobs.lines()) - len(set(jobs.lines())),
                "refused": len(endpoint.refusals),
            }
        seen = {
            "turns": len(set(answers.lines())),
            "kills": hits,
            "busy": errors.lines().count("session_busy"),
            "store_errors": errors.lines().count("store"),
        }
    click.echo(json.dumps(seen | harm))
    sys.exit(any(harm.values()))


if __name__ == "__main__":
    main()
