"""The workloads. Each takes a function that opens a conversation, as clients.py describes."""

import asyncio

MODEL = "claude-sonnet-5-6"
KEY = "sk-benchmark-not-a-real-key"
CONCURRENCY = 8
ROUNDS, CALLS = 20, 12


def prose(name, size):
    lines = (f"{name}, point {number}: this holds until it is revoked.\n" for number in range(size))
    return "".join(lines)[:size].strip()


MANUAL = prose("Manual", 20_000)


def look_up(topic: str) -> str:
    """Look a topic up in the archive."""
    return prose(topic, 400)


async def mapped(client):
    await client.map([MANUAL], [prose(f"Item {number}", 1000) for number in range(40)])


async def sessions(client):
    for number in range(20):
        chat = client.chat()
        for turn in range(2):
            await chat.send([MANUAL], prose(f"Question {number}.{turn}", 200))


async def tool_loop(client):
    await client.chat(look_up).send([MANUAL], "Research this.")


async def changing(client):
    chat = client.chat()
    for turn in range(10):
        await chat.send([MANUAL, f"It is 10:{turn:02}."], prose(f"Question {turn}", 200))


async def forks(client):
    chat = client.chat()
    for turn in range(5):
        await chat.send([MANUAL], prose(f"Question {turn}", 2000))
    for number in range(10):
        await chat.fork().send([MANUAL], prose(f"Variant {number}", 200))


async def compacting(client):
    chat = client.chat(context_window=30_000)
    for turn in range(50):
        await chat.send([MANUAL], prose(f"Question {turn}", 4000))


async def fan_out(ask, prompts):
    """For a client with no `map` of its own."""
    room = asyncio.Semaphore(CONCURRENCY)

    async def one(prompt):
        async with room:
            await ask(prompt)

    await asyncio.gather(*map(one, prompts))


CASES = {
    "`map`": mapped,
    "Short sessions": sessions,
    "Tool loop": tool_loop,
    "Changing fragment": changing,
    "Forks": forks,
    "Compaction": compacting,
}
