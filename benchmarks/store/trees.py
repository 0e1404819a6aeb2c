"""`kill -9` at random moments in trees of parallel sub-agents, which wait for approvals.

A tree is killed again and again as it is resumed. Exits with 1 if anything was harmed.
"""

import json
import random
import re
import sys
from collections import Counter
from functools import partial

import click

from benchmarks.store.harness import (
    Ledger,
    fresh_store,
    is_allowed,
    kill_within,
    place_in_turn,
    postgres_option,
    work_tool,
)
from turnkeep import Agent, Tool, TurnkeepError
from turnkeep.testing import Script, ScriptedEndpoint, tool_use

COMMITS = 40
MOST_PAUSES = 10
HARMS = ("stuck", "lost", "run_again", "asked_again", "run_unapproved", "left_undone", "refused")
# By depth, the rounds of calls that an agent may make.
PLANS = (
    [[["ask", "ask", "work"]], [["ask", "pay", "ask"], ["ask"]]],
    [[["work", "pay"], ["work"]], [["ask", "ask"]], [["pay", "ask"]], [["work"]]],
    [[["pay"]], [["work", "work"]]],
)


def calls_of(task):
    """Each round's calls, as the tool and a job that names the task, the round and the place."""
    rounds = random.Random(task).choice(PLANS[task.count("/") // 2])
    return [
        [(name, f"{task}/{round}/{place}") for place, name in enumerate(names)]
        for round, names in enumerate(rounds)
    ]


def all_calls(task):
    for name, job in (call for round in calls_of(task) for call in round):
        yield name, job
        yield from all_calls(job) if name == "ask" else ()


def respond(request):
    task, done = place_in_turn(request)
    calls = [*calls_of(task), []][done]
    blocks = [tool_use(name, {"task" if name == "ask" else "job": job}) for name, job in calls]
    return Script([f"Reply {task}#{done}", *blocks], delta_size=64)


def lead_agent(jobs, store, config):
    tools = [work_tool(jobs), Tool(work_tool(jobs), name="pay", approval=True)]
    agent = Agent(tools=tools, **config)
    for place in (None, store):
        ask = agent.as_tool("ask", "Hand on a task.")
        agent = Agent(tools=[*tools, ask], store=place, **config)
    return agent


def carry_on(agent, task):
    """One resume after a crash, and one after each pause. Gives the answer."""
    session = agent.session(task)
    reply = session.resume() if session.messages else session.send(task)
    for _ in range(MOST_PAUSES):
        if not (pending := session.pending):
            break
        for call in pending:
            session.decide(call.call_id, is_allowed(call.input["job"]))
        reply = session.resume()
    return reply.text


def kill_tree(agent, endpoint, task, chance):
    found, committed, stored = Counter(), set(), set()

    def take_stock():
        asked = {"{}#{}".format(*place_in_turn(each)) for each in endpoint.requests}
        found["asked_again"] += len(asked & stored)
        endpoint.requests.clear()
        export = agent.sessions.export(task)
        stored.update(re.findall(r"Reply (\S+#\d)", export))
        return export

    agent.session(task)
    for _ in range(chance.randint(1, 4)):
        was_hit, ids = kill_within(partial(carry_on, agent, task), COMMITS, chance)
        committed.update(ids)
        found["kills"] += was_hit
        take_stock()
        if not was_hit:
            break
    try:
        found["stuck"] += carry_on(agent, task) != f"Reply {task}#{len(calls_of(task))}"
    except TurnkeepError as error:
        found["stuck"] += 1
        click.echo(f"{task}: {error}", err=True)
    export = take_stock()
    found["lost"] += len(committed - {json.loads(line)["id"] for line in export.splitlines()})
    found.update(trees=1, committed=len(committed), replies=len(stored))
    return found, export


def audit(task, export, runs):
    """Each sub-agent came to its end, and each call has the result that it should."""
    found = Counter(unknown_outcomes=export.count("outcome is unknown"))
    undone = 0
    for name, job in all_calls(task):
        if name == "ask":
            found["sub_agents"] += 1
            # Once as its reply, and once as its parent's result.
            found["left_undone"] += export.count(f"Reply {job}#{len(calls_of(job))}") < 2
        elif name == "pay" and not is_allowed(job):
            found["run_unapproved"] += job in runs
        else:
            undone += not (job in runs and f'Did {job}"' in export)
    found["left_undone"] += abs(undone - found["unknown_outcomes"])
    return found


@click.command(help=__doc__)
@click.option("--kills", default=1000, show_default=True)
@click.option("--seed", default=0)
@postgres_option
def main(kills, seed, postgres):
    chance, found = random.Random(seed), Counter()
    with fresh_store(postgres) as (store, folder), ScriptedEndpoint() as endpoint:
        endpoint.cautious, endpoint.responder = True, respond
        jobs = Ledger(folder / "jobs")
        with lead_agent(jobs, store, endpoint.config) as agent:
            carry_on(agent, "warm")
            while found["kills"] < kills:
                task = f"tree{seed}-{found['trees']}"
                seen, export = kill_tree(agent, endpoint, task, chance)
                seen += audit(task, export, set(jobs.lines()))
                if any(seen[each] for each in HARMS):
                    click.echo(f"{task}: {dict(seen)}", err=True)
                found += seen
                if found["trees"] % 20 == 0:
                    click.echo(f"So far: {dict(found)}", err=True)
        found["tool_runs"] = len(jobs.lines())
        found["run_again"] = len(jobs.lines()) - len(set(jobs.lines()))
        found["refused"] = len(endpoint.refusals)
    harm = {each: found.pop(each, 0) for each in HARMS}
    click.echo(json.dumps(found | harm))
    sys.exit(any(harm.values()))


if __name__ == "__main__":
    main()
