"""Each operation of a store, at a usual size and at ten times that.

In milliseconds: this process's CPU time, then in brackets the time that passed, with a server's.
"""

import random
import time
from itertools import accumulate

import click
from harness import fresh_store, postgres_option

from turnkeep import Agent
from turnkeep.core.history import Entry
from turnkeep.store.entries import chain
from turnkeep.store.sessions import SessionRow
from turnkeep.store.store import open_store

chance = random.Random(0)
WORDS = ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=7)) for _ in range(20_000)]
FREQUENCIES = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
OFFLINE = {"base_url": "http://127.0.0.1:9", "api_key": "unused", "model": "claude-sonnet-5-6"}


def messages(count):
    for number in range(count):
        text = " ".join(chance.choices(WORDS, cum_weights=FREQUENCIES, k=40))
        yield {
            "role": ("user", "assistant")[number % 2],
            "content": [{"type": "text", "text": text}],
        }


def best(work, attempts=3):
    times = []
    for attempt in range(attempts):
        cpu, start = time.process_time(), time.perf_counter()
        work(attempt)
        times.append((time.process_time() - cpu, time.perf_counter() - start))
    return "{:,.1f} ({:,.1f})".format(*(min(each) * 1000 for each in zip(*times, strict=True)))


def long_session(agent, size):
    session, catalog = agent.session("long"), agent.sessions
    session.extend(messages(size))
    exported = catalog.export("long")
    return {
        "Resume N messages": best(lambda _: agent.session("long").usage),
        "Fork them, once open": best(lambda _: session.fork()),
        "Export them": best(lambda _: catalog.export("long")),
        "Export them as HTML": best(lambda _: catalog.export("long", "html")),
        "Import them": best(lambda attempt: catalog.import_(exported, id=f"copy{attempt}")),
        "Delete them": best(lambda attempt: catalog.delete(f"copy{attempt}")),
    }


def many_sessions(agent, location, size):
    store, catalog = open_store(location), agent.sessions
    for number in range(size):
        entries = [Entry(kind, m) for kind, m in zip(("prompt", "reply"), messages(2), strict=True)]
        store.create(SessionRow(id=f"s{number}", head=entries[-1].id), chain(None, entries))
    store.database.close()
    return {
        "List 100 of N sessions": best(lambda _: catalog.list()),
        "First search, which indexes them all": best(lambda _: catalog.list(query="x"), 1),
        "Search them for a rare word": best(lambda _: catalog.list(query=WORDS[5000])),
        "Search for two words that most have": best(
            lambda _: catalog.list(query=f"{WORDS[0]} {WORDS[1]}")
        ),
        "Delete one of them": best(lambda attempt: catalog.delete(f"s{attempt}")),
    }


def measure(size, postgres):
    with fresh_store(postgres) as (store, _), Agent(store=store, **OFFLINE) as agent:
        found = long_session(agent, size)
    with fresh_store(postgres) as (store, _), Agent(store=store, **OFFLINE) as agent:
        return found | many_sessions(agent, store, size)


@click.command(help=__doc__)
@click.option("--size", default=1000, show_default=True, help="The usual N.")
@postgres_option
def main(size, postgres):
    usual, large = measure(size, postgres), measure(size * 10, postgres)
    click.echo(f"{'':40}{size:>20,}{size * 10:>20,}")
    for name in usual:
        click.echo(f"{name:40}{usual[name]:>20}{large[name]:>20}")


if __name__ == "__main__":
    main()
