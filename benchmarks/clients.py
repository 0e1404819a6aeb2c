"""Each client, as its own docs would have it. Run as: clients.py CLIENT URL REPEATS WORKLOAD...

A client takes the URL and the tool, and returns a function from a prompt to the streamed text.
"""

import asyncio
import inspect
import json
import sys
import tempfile
import time
import uuid

from workloads import KEY, MODEL, WORKLOADS

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
REQUEST = {"model": MODEL, "max_tokens": 4096, "tools": [{"name": "work", "input_schema": SCHEMA}]}


def turnkeep_agent(url, tool):
    from turnkeep import Agent

    store = f"{tempfile.mkdtemp()}/sessions.db"
    return Agent(
        base_url=url, api_key=KEY, model=MODEL, profile="anthropic", tools=[tool], store=store
    )


def turnkeep_sync(url, tool):
    agent = turnkeep_agent(url, tool)

    def ask(prompt):
        stream = agent.session(uuid.uuid4().hex).stream(prompt)
        return "".join([event.text for event in stream if event.type == "text"])

    return ask


def turnkeep_async(url, tool):
    agent = turnkeep_agent(url, tool)

    async def ask(prompt):
        stream = (await agent.asession(uuid.uuid4().hex)).astream(prompt)
        return "".join([event.text async for event in stream if event.type == "text"])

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


def sdk_sync(url, tool):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key=KEY)

    def ask(prompt):
        messages = [{"role": "user", "content": prompt}]
        while True:
            with client.messages.stream(messages=messages, **REQUEST) as stream:
                text = "".join(list(stream.text_stream))
                if answered(messages, stream.get_final_message(), tool):
                    return text

    return ask


def sdk_async(url, tool):
    import anthropic

    client = anthropic.AsyncAnthropic(base_url=url, api_key=KEY)

    async def ask(prompt):
        messages = [{"role": "user", "content": prompt}]
        while True:
            async with client.messages.stream(messages=messages, **REQUEST) as stream:
                text = "".join([piece async for piece in stream.text_stream])
                if answered(messages, await stream.get_final_message(), tool):
                    return text

    return ask


CLIENTS = {
    "turnkeep sync": turnkeep_sync,
    "turnkeep async": turnkeep_async,
    "SDK helper sync": sdk_sync,
    "SDK helper async": sdk_async,
}


def measure(client, url, repeats, names):
    """The least CPU that each workload took, in all threads of this process."""
    received = []

    def work(text: str) -> str:
        """Do some work."""
        received.append(text)
        return workload.result

    ask, seconds = CLIENTS[client](url, work), {}
    with asyncio.Runner() as runner:
        for name in ["warm-up", *names * repeats]:
            workload = WORKLOADS[name]
            received.clear()
            began = time.process_time()
            text = ask(f"workload:{name}.")
            text = runner.run(text) if inspect.iscoroutine(text) else text
            seconds.setdefault(name, []).append(time.process_time() - began)
            if (text, received) != (workload.answer, [workload.argument] * workload.rounds):
                sys.exit(f"{client} got a wrong result in {name}")
    return {name: min(seconds[name]) for name in names}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4:])))
