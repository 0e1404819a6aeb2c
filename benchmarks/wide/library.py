"""The sync and the async API. Each action is written once, and its `api` picks the twin."""

import asyncio
import json
from collections import deque
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

from wide.meter import metered

from turnkeep import Agent, Toolset
from turnkeep.cli.tool_files import load_tools

NAME = "wide"


class Passing:
    """A hook that changes nothing."""

    async def wrap_turn(self, context, proceed):
        return await proceed()

    async def wrap_tool(self, call, context, proceed):
        return await proceed(call)

    async def wrap_request(self, request, context, proceed):
        return await proceed(request)


class Api:
    def options(self, tools):
        return {"tools": tools}


class Sync(Api):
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


class Async(Api):
    def run(self, work):
        return asyncio.run(work)

    async def enter(self, stack, manager):
        return await stack.enter_async_context(manager)

    async def call(self, target, name, *arguments, **options):
        return await getattr(target, f"a{name}")(*arguments, **options)

    async def feed(self, reader, target, name, *arguments, **options):
        async for each in getattr(target, f"a{name}")(*arguments, **options):
            reader(each)


class Hooked(Async):
    def options(self, tools):
        return {"tools": [Toolset(lambda _: tools)], "hooks": [Passing() for _ in range(3)]}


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


async def answer_of(session, request_id):
    async for event in session.afollow(request_id):
        last = event
    return last.reply


@asynccontextmanager
async def working(agent):
    async with asyncio.TaskGroup() as group:
        group.create_task(agent.awork())
        yield
        await agent.aclose()


def elsewhere(order):
    """An agent that shares only the store, as that of another process would."""
    return Agent(name=NAME, store=order.store, **order.settings)


async def submitted(api, agent, order):
    async with elsewhere(order) as front, working(agent):
        session = await front.asession(order.session)
        request = await session.asubmit(order.text, attachments=list(map(Path, order.attachments)))
        if (reply := await answer_of(session, request)).stop_reason == "approval":
            for call in await session.apending():
                await session.adecide(call.call_id, True)
            reply = await answer_of(session, None)
    return reply.text


async def followed(api, agent, order):
    stream = (await agent.asession(order.session)).astream(order.text, detach=True)
    await anext(stream)
    await stream.aclose()
    sessions = [await agent.asession(order.session) for _ in range(order.count)]
    replies = await asyncio.gather(*(answer_of(each, stream.request_id) for each in sessions))
    [text] = {reply.text for reply in replies}
    return text


async def queue(api, agent, order):
    requests = []
    for number, line in enumerate(Path(order.file).read_text().splitlines()):
        session = await agent.asession(f"{order.session}-{number % order.count}")
        requests.append((session, await session.asubmit(json.loads(line))))
    async with working(agent):
        return [(await answer_of(*each)).text for each in requests]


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
ASYNC_ACTIONS = ACTIONS | {"followed": followed, "queue": queue}


def perform(api, actions, order, pid):
    """In the worker. `pid` is the process to meter."""
    with metered(pid) as cost:
        shown = api.run(_with_agent(api, actions, order))
    return str(shown), cost


async def _with_agent(api, actions, order):
    async with AsyncExitStack() as stack:
        tools = load_tools(Path(order.tools)) if order.tools else []
        if order.mcp:
            from turnkeep.toolsets import McpTools

            tools = (await api.enter(stack, McpTools(Path(order.mcp), approval=False))).tools
        agent = Agent(name=NAME, store=order.store, **api.options(tools), **order.settings)
        await api.enter(stack, agent)
        if order.workspace:
            from turnkeep.toolsets import Workspace

            workspace = stack.enter_context(closing(Workspace(order.workspace, allow=["shell"])))
            agent = workspace.equip(agent)
        return await actions[order.action](api, agent, order)
