"""`turnkeep serve` beside LiteLLM's proxy: uv run --extra gateway benchmarks/gateway/run.py

Both stand before one scripted upstream and take turns. Every reply is checked for its whole text.
"""

import asyncio
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp
import servers
from upstream import WORDS, reply_text

ROUNDS = 3
OPEN_STREAMS = 500
LONG_STREAMS, LONG_CHUNKS, GAP = 8, 400, 0.025
# The clock of a process ticks in hundredths, so a sample runs until it holds this much CPU.
SAMPLE_CPU_SECONDS = 0.5
HEADERS = {"authorization": f"Bearer {servers.KEY}", "anthropic-version": "2023-06-01"}


def agent_history(rounds=50):
    messages = [{"role": "user", "content": "Read the project."}]
    for n in range(rounds):
        call = {"type": "tool_use", "id": f"call_{n}", "name": "read", "input": {"path": f"{n}.py"}}
        result = {"type": "tool_result", "tool_use_id": f"call_{n}", "content": "a = b + 1\n" * 200}
        messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    return {
        "messages": [*messages, {"role": "assistant", "content": "Read."}],
        "tools": [{"name": "read", "description": "Read a file.", "input_schema": schema}],
    }


def body(chunks, gap=0.0, stream=True, messages=(), **fields):
    messages = [*messages, {"role": "user", "content": f"chunks={chunks} gap={gap}"}]
    return {
        "model": "scripted",
        "max_tokens": 4096,
        "stream": stream,
        "messages": messages,
    } | fields


async def ask(http, server, chunks, **options):
    async with http.post(f"{server.url}/v1/messages", json=body(chunks, **options)) as response:
        text = await response.text()
    assert response.status == 200, text
    if options.get("stream", True):
        events = [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]
        assert events[-1]["type"] == "message_stop", text[-500:]
        pieces = [event.get("delta", {}) for event in events]
    else:
        pieces = json.loads(text)["content"]
    assert "".join(piece.get("text", "") for piece in pieces) == reply_text(chunks), text[-500:]


async def settled_cpu(server):
    await asyncio.sleep(0.3)  # Work that a server leaves until after its reply counts too.
    return server.cpu_seconds()


async def cpu_per_request(http, server, chunks=20, **options):
    before, count = await settled_cpu(server), 0
    while server.cpu_seconds() - before < SAMPLE_CPU_SECONDS:
        await asyncio.gather(*(ask(http, server, chunks, **options) for _ in range(8)))
        count += 8
    return (await settled_cpu(server) - before) / count


async def cpu_per_chunk(http, server):
    """Chunks drip, as a model's do. What the requests cost without them is taken off."""
    fixed = await cpu_per_request(http, server, chunks=1)
    before = await settled_cpu(server)

    async def staggered(number):
        await asyncio.sleep(GAP * number / LONG_STREAMS)
        await ask(http, server, LONG_CHUNKS + 1, gap=GAP)

    await asyncio.gather(*map(staggered, range(LONG_STREAMS)))
    return ((await settled_cpu(server) - before) / LONG_STREAMS - fixed) / LONG_CHUNKS


async def first_token(http, url, gap):
    """The response, still open, and the seconds that its first word took."""
    began = time.perf_counter()
    response = await http.post(url, json=body(2, gap))
    async for line in response.content:
        if WORDS[0].encode() in line:
            return response, time.perf_counter() - began
    raise AssertionError(f"{url} answered {response.status} without a word")


async def added_delays(http, upstream, gateways):
    urls = [f"{upstream}/chat/completions", *(f"{each.url}/v1/messages" for each in gateways)]
    seconds = {url: [] for url in urls}
    for url in urls * 200:
        response, took = await first_token(http, url, gap=0.01)
        await response.read()
        seconds[url].append(took)
        await asyncio.sleep(0.02)
    direct, *through = map(median, seconds.values())
    return [each - direct for each in through]


async def memory_with_open_streams(http, server):
    url, responses = f"{server.url}/v1/messages", []
    for _ in range(OPEN_STREAMS // 20):
        opened = await asyncio.gather(*(first_token(http, url, gap=3000) for _ in range(20)))
        responses += [response for response, _ in opened]
    resident = server.resident_mib()
    assert not any(response.content.is_eof() for response in responses)
    for response in responses:
        response.close()
    return resident


def show(title, values, scale=1, digits=2):
    ours, theirs = (f"{value * scale:,.{digits}f}" for value in values)
    print(f"| {title} | {ours} | {theirs} | {values[1] / values[0]:.1f}x |", flush=True)


async def measure(upstream, gateways):
    async def in_turns(sample, **options):
        rounds = [[await sample(http, g, **options) for g in gateways] for _ in range(ROUNDS)]
        return [median(column) for column in zip(*rounds, strict=True)]

    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(connector=connector, headers=HEADERS) as http:
        for gateway in gateways:
            for stream in (True, False) * 10:
                await ask(http, gateway, 20, stream=stream)
        print(f"| | turnkeep | LiteLLM {servers.LITELLM_VERSION} | Ratio |\n|---|--:|--:|--:|")
        show("CPU per streamed chunk, µs", await in_turns(cpu_per_chunk), 1e6, 0)
        for title, options in {
            "ordinary request": {"stream": False},
            "streamed request of 20 chunks": {},
            "streamed request with 50 tool rounds of history": agent_history(),
        }.items():
            show(f"CPU per {title}, ms", await in_turns(cpu_per_request, **options), 1e3)
        show("Added time to first token, ms", await added_delays(http, upstream, gateways), 1e3)
        memory = [await memory_with_open_streams(http, gateway) for gateway in gateways]
        show(f"Resident memory with {OPEN_STREAMS} open streams, MiB", memory, digits=0)


def main():
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    command = [sys.executable, Path(__file__).with_name("upstream.py")]
    with (
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as script,
        tempfile.TemporaryDirectory() as folder,
    ):
        upstream = script.stdout.readline().strip()
        with (
            servers.turnkeep(upstream, Path(folder)) as ours,
            servers.litellm(upstream, Path(folder)) as theirs,
        ):
            asyncio.run(measure(upstream, [ours, theirs]))
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"\nPython {platform.python_version()}, {machine}, load {os.getloadavg()[1]:.1f}.")


if __name__ == "__main__":
    main()
