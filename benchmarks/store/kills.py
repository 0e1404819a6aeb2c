"""`kill -9` at random moments of a tool-using turn. Exits with 1 if anything was harmed."""

import json
import random
import sys
from collections import Counter
from functools import partial

import click

from benchmarks.store.harness import (
    Ledger,
    fresh_store,
    kill_within,
    postgres_option,
    tool_using_model,
    work_tool,
)
from turnkeep import Agent, TurnkeepError

ROUNDS, CALLS = 2, 2
COMMITS = 2 + ROUNDS * (1 + CALLS)


def send(agent, session_id, prompt):
    agent.session(session_id).send(prompt)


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
                was_hit, committed = kill_within(
                    partial(send, agent, session_id, prompt), COMMITS, chance
                )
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
