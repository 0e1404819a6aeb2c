"""Runs workloads with one client: `clients.py CLIENT [SETTING WORKLOAD URL]...`.

A client has `map(system, prompts)` and `chat(*tools)`. A chat has `send(system, prompt)`, where
`system` is a list of fragments, and `fork()`. A setting says what a peer is told to cache: the
`default`, the `system` prompt, or `all` that it can. A peer's `ask` is `send` without compaction,
and returns the answer.
"""

import asyncio
import copy
import math
import sys
import tempfile

from cases import CASES, CONCURRENCY, KEY, MODEL, fan_out

MARK = {"cache_control": {"type": "ephemeral"}}


class Turnkeep:
    def __init__(self, url, setting):
        from turnkeep import Agent

        where = {"base_url": url, "api_key": KEY, "model": MODEL, "profile": "anthropic"}
        self.agent = Agent(**where, store=f"{tempfile.mkdtemp()}/sessions.db")

    async def map(self, system, prompts):
        async for _, reply in self.agent.derive(system=system).amap(
            prompts, concurrency=CONCURRENCY
        ):
            assert reply.text

    def chat(self, *tools, **config):
        agent = self.agent.derive(tools=tools, **config)
        return TurnkeepChat(agent, f"chat-{len(agent.sessions.list())}")


class TurnkeepChat:
    def __init__(self, agent, name):
        self.agent, self.name = agent, name

    async def send(self, system, prompt):
        await self.agent.derive(system=system).session(self.name).asend(prompt)

    def fork(self):
        return TurnkeepChat(self.agent, self.agent.session(self.name).fork().id)


class Peer:
    """It is its own chat, and keeps the history as a list."""

    def __init__(self, url, setting):
        self.setting, self.tools, self.history = setting, (), []
        self.connect(url)

    async def map(self, system, prompts):
        await fan_out(lambda prompt: self.chat().send(system, prompt), prompts)

    def chat(self, *tools, context_window=math.inf):
        chat = copy.copy(self)
        chat.tools, chat.history, chat.window, chat.characters = tools, [], context_window, 0
        return chat

    async def send(self, system, prompt):
        """It compacts by hand, in the way that suits the cache: a summary is one more turn."""
        if (self.characters + len("".join([*system, prompt]))) / 4 > 0.8 * self.window:
            prompt = f"{await self.ask(system, 'Summarize our conversation.')}\n\n{prompt}"
            self.history, self.characters = [], 0
        self.characters += len(prompt) + len(await self.ask(system, prompt))

    def fork(self):
        chat = self.chat(*self.tools)
        chat.history = list(self.history)
        return chat

    def blocks(self, system):
        """With a breakpoint by hand after the fragment that never changes."""
        first, *rest = ({"type": "text", "text": text} for text in system)
        return [first if self.setting == "default" else first | MARK, *rest]

    @property
    def automatic(self):
        return MARK if self.setting == "all" else {}


class Sdk(Peer):
    def connect(self, url):
        import anthropic

        self.client = anthropic.AsyncAnthropic(base_url=url, api_key=KEY)

    async def ask(self, system, prompt):
        self.history.append({"role": "user", "content": prompt})
        schema = {"type": "object", "properties": {"topic": {"type": "string"}}}
        tools = [{"name": tool.__name__, "input_schema": schema} for tool in self.tools]
        request = {"model": MODEL, "max_tokens": 4096, "system": self.blocks(system)}
        request |= self.automatic | ({"tools": tools} if tools else {})
        while True:
            async with self.client.messages.stream(messages=self.history, **request) as stream:
                reply = await stream.get_final_message()
            self.history.append({"role": "assistant", "content": reply.content})
            results = [
                {"type": "tool_result", "tool_use_id": b.id, "content": self.tools[0](**b.input)}
                for b in reply.content
                if b.type == "tool_use"
            ]
            if not results:
                return reply.content[0].text
            self.history.append({"role": "user", "content": results})


class PydanticAi(Peer):
    def connect(self, url):
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        self.model = AnthropicModel(MODEL, provider=AnthropicProvider(api_key=KEY, base_url=url))

    async def ask(self, system, prompt):
        from pydantic_ai import Agent, UsageLimits

        settings = {"default": {}, "system": {"cache": {"messages": False}}, "all": {"cache": True}}
        # What changes is given as a function, which is how it tells the two kinds apart.
        agent = Agent(self.model, instructions=system[0], tools=self.tools)
        if system[1:]:
            agent.instructions(lambda: system[1])
        result = await agent.run(
            prompt,
            message_history=self.history,
            model_settings=settings[self.setting],
            usage_limits=UsageLimits(request_limit=None),
        )
        self.history = result.all_messages()
        return result.output


class Chatlas(Peer):
    def connect(self, url):
        from chatlas import ChatAnthropic

        self.provider = ChatAnthropic(model=MODEL, api_key=KEY, kwargs={"base_url": url}).provider

    async def ask(self, system, prompt):
        from chatlas import Chat

        chat = Chat(self.provider, system_prompt="\n\n".join(system))
        chat.set_turns(self.history)
        for tool in self.tools:
            chat.register_tool(tool)
        await chat.chat_async(prompt, echo="none")
        self.history = chat.get_turns()
        return self.history[-1].text


class Langchain(Peer):
    def connect(self, url):
        from langchain_anthropic import ChatAnthropic

        self.model = ChatAnthropic(model=MODEL, api_key=KEY, base_url=url, max_tokens=4096)

    async def ask(self, system, prompt):
        from langchain_core.messages import SystemMessage, ToolMessage

        model = self.model.bind_tools(self.tools) if self.tools else self.model
        self.history.append(("user", prompt))
        while True:
            messages = [SystemMessage(self.blocks(system)), *self.history]
            self.history.append(reply := await model.ainvoke(messages, **self.automatic))
            if not reply.tool_calls:
                return reply.text
            for call in reply.tool_calls:
                result = self.tools[0](**call["args"])
                self.history.append(ToolMessage(result, tool_call_id=call["id"]))


CLIENTS = {
    "turnkeep": Turnkeep,
    "SDK helper": Sdk,
    "pydantic-ai": PydanticAi,
    "chatlas": Chatlas,
    "langchain-anthropic": Langchain,
}


async def main(name, *runs):
    for setting, case, url in zip(runs[::3], runs[1::3], runs[2::3], strict=True):
        await CASES[case](CLIENTS[name](url, setting))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
