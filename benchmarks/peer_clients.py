"""The peers, as clients.py describes a client.

Each has its defaults, but for limits on tool rounds and pydantic-ai on aiohttp, and shares its
connections between conversations where it can. None of them stores anything.
"""

import json

from clients import sdk_on_aiohttp
from workloads import KEY, MODEL, SCHEMA


def _chatlas(url, tool):
    from chatlas import Chat, ChatAnthropic

    provider = ChatAnthropic(model=MODEL, api_key=KEY, kwargs={"base_url": url}).provider

    def new_chat():
        chat = Chat(provider)
        chat.register_tool(tool)
        return chat

    return new_chat


def chatlas_sync(url, tool, store):
    new_chat = _chatlas(url, tool)
    return lambda prompt, session: "".join(new_chat().stream(prompt))


def chatlas_async(url, tool, store):
    new_chat = _chatlas(url, tool)

    async def ask(prompt, session):
        return "".join([piece async for piece in await new_chat().stream_async(prompt)])

    return ask


def pydantic_ai_agent(url, tool, **more):
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=sdk_on_aiohttp(url)))
    return Agent(model, tools=[tool], **more), {"usage_limits": UsageLimits(request_limit=None)}


def pydantic_ai_async(url, tool, store):
    agent, options = pydantic_ai_agent(url, tool)

    async def ask(prompt, session):
        async with agent.run_stream(prompt, **options) as run:
            return "".join([piece async for piece in run.stream_text(delta=True, debounce_by=None)])

    return ask


def pydantic_ai_parent(url, tool, store):
    from pydantic_ai import Agent, RunContext

    child, options = pydantic_ai_agent(url, tool)
    parent = Agent(child.model)

    @parent.tool
    async def delegate(context: RunContext, task: str) -> str:
        """Hand a task over."""
        return (await child.run(task, usage=context.usage, **options)).output

    async def ask(prompt, session):
        return (await parent.run(prompt, **options)).output

    return ask


def _langchain(url, tool):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.messages import ToolMessage

    def answered(messages, chunks):
        # All at once: adding chunks one by one parses the tool's input again at each.
        reply = chunks[0] + chunks[1:]
        results = [ToolMessage(tool(**c["args"]), tool_call_id=c["id"]) for c in reply.tool_calls]
        messages += [reply, *results]
        return None if results else str(reply.text)

    return ChatAnthropic(model=MODEL, api_key=KEY, base_url=url).bind_tools([tool]), answered


def langchain_sync(url, tool, store):
    model, answered = _langchain(url, tool)

    def ask(prompt, session):
        messages = [("user", prompt)]
        while (text := answered(messages, list(model.stream(messages)))) is None:
            pass
        return text

    return ask


def langchain_async(url, tool, store):
    model, answered = _langchain(url, tool)

    async def ask(prompt, session):
        messages = [("user", prompt)]
        while (text := answered(messages, [c async for c in model.astream(messages)])) is None:
            pass
        return text

    return ask


def llm_sync(url, tool, store):
    import llm

    model = llm.get_model(f"anthropic/{MODEL}")
    model.base_url = url
    return lambda prompt, session: "".join(
        model.conversation(tools=[tool]).chain(prompt, key=KEY, chain_limit=1000)
    )


def litellm_async(url, tool, store):
    import litellm

    def answered(messages, chunks):
        reply = litellm.stream_chunk_builder(chunks).choices[0].message
        calls = [call.model_dump() for call in reply.tool_calls or ()]
        messages.append({"role": "assistant", "content": reply.content, "tool_calls": calls})
        for call in reply.tool_calls or ():
            result = tool(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return None if reply.tool_calls else reply.content

    tools = [{"type": "function", "function": {"name": "work", "parameters": SCHEMA}}]
    where = {"model": f"anthropic/{MODEL}", "api_base": url, "api_key": KEY}
    options = {**where, "tools": tools, "stream": True}

    async def ask(prompt, session):
        messages = [{"role": "user", "content": prompt}]
        while True:
            stream = await litellm.acompletion(messages=messages, **options)
            if text := answered(messages, [chunk async for chunk in stream]):
                return text

    return ask
