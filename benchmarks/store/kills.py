"""`kill -9` at random moments of a tool-using turn. Exits with 1 if anything was harmed."""

import json
import os
import random
import sys
import time
from collections import Counter
from functools import partial

import click
from harness import Ledger, forked, fresh_store, kill, postgres_option, tool_using_model, work_tool

from turnkeep import Agent, TurnkeepError
from turnkeep.store.store import Store

ROUNDS, CALLS = 2, 2
COMMITS = 2 + ROUNDS * (1 + CALLS)


def victim(agent, session_id, prompt, pipe):
    """Reports that it is about to write, then the ids of each commit as soon as it is made."""
    write, claim = Store.write_steps, Store.claim_steps

    def reporting_claim(*arguments, **options):
        os.write(pipe, b"\n")
        return claim(*arguments, **options)

    def reporting_write(store, claim, row, change, **options):
        outcome = yield from write(store, claim, row, change, **options)
        os.write(pipe, f"{' '.join(entry.id for entry in change.entries)}\n".encode())
        return outcome

    Store.write_steps, Store.claim_steps = reporting_write, reporting_claim
    agent.session(session_id).send(prompt)


def kill_one(agent, session_id, prompt, chance):
    """Whether the turn was hit, and the entries known to have been committed."""
    reading, writing = os.pipe()
    pid = forked(partial(victim, agent, session_id, prompt, writing))
    os.close(writing)
    with os.fdopen(reading) as reports:
        # Counted in commits, so that the kills cover the whole turn on a machine of any speed.
        lines = [reports.readline() for _ in range(chance.randint(1, COMMITS))]
        time.sleep(chance.choice((0.001, 0.005)) * chance.random())
        return kill(pid), " ".join([*lines, reports.read()]).split()


def recover(agent, session_id, prompt, chance):
    """Go on as a user might: resume twice, or just ask something else."""
    session = agent.session(session_id)
    if session.messages and chance.random() < 0.5:
        session.resume()
        agent.session(session_id).resume()
    return session.send(f"plain {prompt}").text == f"Answer to plain {prompt}"


@click.command(help=__doc__)
@click.option("--kills", default=1000, show_default=True)
@click.option("--seed", default=0)
@postgres_option
def main(kills, seed, postgres):
    chance, found = random.Random(seed), Counter(kills=0, stuck=0, lost=0, unknown_outcomes=0)
    with fresh_store(postgres) as (store, folder), tool_using_model(ROUNDS, CALLS) as endpoint:
        jobs = Ledger(folder / "jobs")
        with Agent(store=store, tools=[work_tool(jobs)], **endpoint.config) as agent:
            agent.session("warm").send("warm")
            number = 0
            while found["kills"] < kills:
                session_id, prompt = f"s{number // 4}", f"turn{number}"
                number += 1
                was_hit, committed = kill_one(agent, session_id, prompt, chance)
                found["kills"] += was_hit
                try:
                    found["stuck"] += not recover(agent, session_id, prompt, chance)
                except TurnkeepError as error:
                    found["stuck"] += 1
                    click.echo(f"{session_id}: {error}", err=True)
                exported = map(json.loads, agent.sessions.export(session_id).splitlines())
                found["lost"] += len(set(committed) - {line["id"] for line in exported})
                found["committed"] += len(committed)
                endpoint.requests.clear()
            for each in agent.sessions.list(limit=number):
                messages = agent.session(each["id"]).messages
                found["unknown_outcomes"] += sum("is unknown" in m["content"] for m in messages)
        found["tool_runs"] = len(jobs.lines())
        found["run_again"] = len(jobs.lines()) - len(set(jobs.lines()))
        found["refused"] = len(endpoint.refusals)
    click.echo(json.dumps(found))
    sys.exit(any(found[harm] for harm in ("stuck", "lost", "run_again", "refused")))


if __name__ == "__main__":
    main()
