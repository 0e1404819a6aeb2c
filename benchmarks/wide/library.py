"""The sync and the async API. Each action is written once, and its `api` picks the twin."""

import asyncio
import json
from collections import deque
from contextlib import AsyncExitStack
from pathlib import Path

from wide.meter import metered

from turnkeep import Agent
from turnkeep.cli.tool_files import load_tools


class Sync:
    def run(self, work):
        try:
            work.send(None)  # It never suspends, so it needs no event loop.
        except StopIteration as end:
            return end.value

    async def enter(self, stack, manager):
        return stack.enter_context(manager)

    async def call(self, target, name, *arguments, **options):
        found = getattr(target, name)
        return found(*arguments, **options) if callable(found) else found

    async def feed(self, reader, target, name, *arguments, **options):
        for each in getattr(target, name)(*arguments, **options):
            reader(each)


class Async:
    def run(self, work):
        return asyncio.run(work)

    async def enter(self, stack, manager):
        return await stack.enter_async_context(manager)

    async def call(self, target, name, *arguments, **options):
        return await getattr(target, f"a{name}")(*arguments, **options)

    async def feed(self, reader, target, name, *arguments, **options):
        async for each in getattr(target, f"a{name}")(*arguments, **options):
            reader(each)


async def turn(api, agent, order):
    session, last = await api.call(agent, "session", order.session), deque(maxlen=1)
    output = order.schema and json.loads(Path(order.schema).read_bytes())
    options = {"attachments": list(map(Path, order.attachments)), "output": output}
    await api.feed(last.append, session, "stream", order.text, **options)
    if last[0].reply.stop_reason == "approval":
        for call in await api.call(session, "pending"):
            await api.call(session, "decide", call.call_id, True)
        await api.feed(last.append, session, "stream", None)
    return last[0].reply.text


async def map_(api, agent, order):
    prompts, results = Path(order.file).read_text().splitlines(), []
    inputs = dict(enumerate(map(json.loads, prompts)))
    await api.feed(lambda r: results.append(r[1].text), agent, "map", inputs, job=order.session)
    return results


async def read(api, agent, order):
    return await api.call(await api.call(agent, "session", order.session), "messages")


async def fork(api, agent, order):
    return await api.call(await api.call(agent, "session", order.session), "fork")


async def export(api, agent, order):
    file = Path(order.file)
    text = await api.call(agent.sessions, "export", order.session, file.suffix[1:])
    file.write_text(text, "utf-8")


async def import_(api, agent, order):
    return await api.call(agent.sessions, "import_", Path(order.file))


async def delete(api, agent, order):
    await api.call(agent.sessions, "delete", order.session)


async def list_(api, agent, order):
    return await api.call(agent.sessions, "list", query=order.text, limit=100)


ACTIONS = {f.__name__: f for f in (turn, map_, read, fork, export, import_, delete, list_)}


def perform(api, order, pid):
    """In the worker. `pid` is the process to meter."""
    with metered(pid) as cost:
        shown = api.run(_with_agent(api, order))
    return str(shown), cost


async def _with_agent(api, order):
    async with AsyncExitStack() as stack:
        tools = load_tools(Path(order.tools)) if order.tools else []
        if order.mcp:
            from turnkeep.toolsets import McpTools

            tools = (await api.enter(stack, McpTools(Path(order.mcp), approval=False))).tools
        agent = await api.enter(stack, Agent(store=order.store, tools=tools, **order.settings))
        return await ACTIONS[order.action](api, agent, order)
