"""turnkeep, the SDK's stream helper, and the floor under both.

A client takes the URL, the tool and a store. It returns a function that holds a conversation: from
a prompt and a session's id, through all tool rounds, to the text of the answer.
"""

import asyncio
import json
import sqlite3
import threading
from queue import SimpleQueue

from workloads import KEY, MODEL, SCHEMA

REQUEST = {"model": MODEL, "max_tokens": 4096, "tools": [{"name": "work", "input_schema": SCHEMA}]}


def turnkeep_agent(url, tool, store):
    from turnkeep import Agent

    return Agent(
        base_url=url, api_key=KEY, model=MODEL, profile="anthropic", tools=[tool], store=store
    )


def turnkeep_sync(url, tool, store):
    agent = turnkeep_agent(url, tool, store)

    def ask(prompt, session):
        stream = agent.session(session).stream(prompt)
        return "".join([event.text for event in stream if event.type == "text"])

    return ask


def turnkeep_async(url, tool, store):
    agent = turnkeep_agent(url, tool, store)

    async def ask(prompt, session):
        stream = (await agent.asession(session)).astream(prompt)
        return "".join([event.text async for event in stream if event.type == "text"])

    return ask


def turnkeep_parent(url, tool, store):
    child = turnkeep_agent(url, tool, store).as_tool("delegate", "Hand a task over.")
    parent = turnkeep_agent(url, child, store)

    async def ask(prompt, session):
        return (await (await parent.asession(session)).asend(prompt)).text

    return ask


def answered(messages, message, tool):
    """Add the reply and its tool results to the history. True if it called no tool."""
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": tool(**block.input)}
        for block in message.content
        if block.type == "tool_use"
    ]
    messages += [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    return not results


def sdk_sync(url, tool, store):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key=KEY)

    def ask(prompt, session):
        messages = [{"role": "user", "content": prompt}]
        while True:
            with client.messages.stream(messages=messages, **REQUEST) as stream:
                text = "".join(list(stream.text_stream))
                if answered(messages, stream.get_final_message(), tool):
                    return text

    return ask


def sdk_async(url, tool, store, client=None):
    import anthropic

    client = client or anthropic.AsyncAnthropic(base_url=url, api_key=KEY)

    async def ask(prompt, session):
        messages = [{"role": "user", "content": prompt}]
        while True:
            async with client.messages.stream(messages=messages, **REQUEST) as stream:
                text = "".join([piece async for piece in stream.text_stream])
                if answered(messages, await stream.get_final_message(), tool):
                    return text

    return ask


def sdk_on_aiohttp(url):
    import anthropic

    http_client = anthropic.DefaultAioHttpClient()
    return anthropic.AsyncAnthropic(base_url=url, api_key=KEY, http_client=http_client)


def sdk_aiohttp(url, tool, store):
    return sdk_async(url, tool, store, sdk_on_aiohttp(url))


def floor(url, tool, store, keep=len):
    """Raw events, with no checks. It holds only what the next request needs."""
    import anthropic
    from msgspec.json import decode

    client = sdk_on_aiohttp(url)
    streamed = {"cast_to": object, "stream": True, "stream_cls": anthropic.AsyncStream[object]}
    start = json.dumps({**REQUEST, "stream": True, "messages": []}).encode().removesuffix(b"]}")

    async def ask(prompt, session, show=len):
        keep(message := json.dumps({"role": "user", "content": prompt}).encode())
        body = start + message
        while True:
            stream, pieces = await client.post("/v1/messages", content=body + b"]}", **streamed), []
            async for frame in anthropic.AsyncStream.raw_events(stream.response):
                if frame.event == "content_block_delta":
                    delta = decode(frame.data)["delta"]
                    pieces.append(piece := delta.get("text") or delta["partial_json"])
                    show(piece)
                elif frame.event == "content_block_start":
                    block = decode(frame.data)["content_block"]
            if block["type"] == "text":
                keep(answer := "".join(pieces))
                return answer
            block["input"] = json.loads("".join(pieces))
            keep(call := json.dumps({"role": "assistant", "content": [block]}).encode())
            result = {"type": "tool_result", "tool_use_id": block["id"]}
            result["content"] = tool(**block["input"])
            keep(message := json.dumps({"role": "user", "content": [result]}).encode())
            body = b",".join((body, call, message))

    return ask


def durable_floor(url, tool, store):
    """The floor, with the least that keeps each message: one row, committed on the loop itself."""
    database = sqlite3.connect(store, isolation_level=None)
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE messages (data)"
    )
    return floor(
        url, tool, store, lambda data: database.execute("INSERT INTO messages VALUES (?)", [data])
    )


def sync_floor(url, tool, store):
    """For a caller that blocks and can still be cancelled: the floor, on another thread's loop."""
    import uvloop

    loop, ask_there = uvloop.new_event_loop(), floor(url, tool, store)
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def ask(prompt, session):
        queue = SimpleQueue()
        answer = asyncio.run_coroutine_threadsafe(ask_there(prompt, session, queue.put), loop)
        answer.add_done_callback(lambda _: queue.put(None))
        while queue.get() is not None:
            pass
        return answer.result()

    return ask
