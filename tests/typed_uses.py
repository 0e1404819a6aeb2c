"""Uses of the public API, for mypy and pyright to check in .ci/run. Nothing here runs.

Each `type: ignore` marks a mistake that both must flag, since an ignore that is not needed fails.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=error, enableExperimentalFeatures=true

from dataclasses import dataclass
from typing import Any, Literal, assert_never, assert_type

from pydantic import BaseModel

from turnkeep import (
    Agent,
    Event,
    Message,
    Reply,
    Session,
    Tool,
    ToolContext,
    Toolset,
    TurnkeepError,
    Usage,
)
from turnkeep.testing import ScriptedEndpoint
from turnkeep.toolsets import McpTools, Worksapce, Workspace  # type: ignore[attr-defined]  # noqa: F401


class City(BaseModel):
    name: str


@dataclass
class Unknown:
    reason: str


def outputs(session: Session) -> None:
    assert_type(session.send("?", output=City).output, City)
    assert_type(session.send("?", output=list[City], max_rounds=3).output, list[City])
    assert_type(session.send("?", output=City | Unknown).output, City | Unknown)
    assert_type(session.send("?", output=Literal["yes", "no"]).output, Literal["yes", "no"])
    assert_type(session.send("?", output={"type": "object"}), Reply[Any])
    assert_type(session.send("?").text, str)
    assert_type(session.resume(output=City).output, City)
    assert_type(session.resume({"call": 1}, output=City | None).output, City | None)
    assert_type(session.resume(output=Literal[1, 2]).output, Literal[1, 2])
    print(session.send("?", output=City).output.nmae)  # type: ignore[attr-defined]


def streams(session: Session) -> None:
    with session.stream("?", output=City | Unknown, discards=True) as stream:
        for event in stream:
            if event.type == "done":
                assert_type(event.reply.output, City | Unknown)
    for each in session.stream("?", output=Literal["yes", "no"]):
        if each.type == "done":
            assert_type(each.reply.output, Literal["yes", "no"])


def maps(agent: Agent) -> None:
    for _, either in agent.map(["?"], output=City | Unknown, concurrency=4):
        assert_type(either, Reply[City | Unknown] | TurnkeepError)
    for _, result in agent.map({"a": "?"}, output=Literal["yes", "no"]):
        if not isinstance(result, TurnkeepError):
            assert_type(result.output, Literal["yes", "no"])


async def twins(agent: Agent, session: Session) -> None:
    assert_type((await session.asend("?", output=City | Unknown)).output, City | Unknown)
    assert_type((await session.aresume(output=Literal["yes"])).output, Literal["yes"])
    async with session.astream("?", output=City) as stream:
        async for event in stream:
            if event.type == "done":
                assert_type(event.reply.output, City)
    async for _, result in agent.amap(["?"], output=City):
        assert_type(result, Reply[City] | TurnkeepError)


def messages(session: Session) -> None:
    message = session.messages[0]
    assert_type(message, Message)
    assert_type(message["role"], Literal["user", "assistant", "tool", "system"])
    assert_type(message["metadata"]["entry"], str)
    assert_type(message["metadata"].get("is_error"), bool | None)
    for call in message["metadata"].get("tool_calls", []):
        assert_type(call["name"], str)
    print(message["metadata"]["entyr"])  # type: ignore[typeddict-item]


def events(event: Event) -> None:
    if event.type == "text" or event.type == "reasoning" or event.type == "tool_input":
        assert_type(event.text, str)
    elif event.type == "tool_call" or event.type == "approval":
        assert_type(event.input, dict[str, Any])
    elif event.type == "tool_result":
        assert_type(event.denied, bool)
    elif event.type == "round_end":
        assert_type(event.usage, Usage)
    elif event.type == "subagent":
        events(event.event)
    elif event.type == "notice":
        assert_type(event.text, str)
    elif event.type == "progress":
        print(event.data)
    elif event.type == "output":
        print(event.value)
    elif event.type == "done":
        assert_type(event.reply.usage.cost, float | None)
    elif event.type == "round_start" or event.type == "discard":
        print(event.text)  # type: ignore[union-attr]
    else:
        assert_never(event)


def misspelt_import() -> None:
    from turnkeep import Agnet  # type: ignore[attr-defined]  # noqa: F401


def settings(agent: Agent, session: Session) -> None:
    Agent(model="claude-sonnet-5-6", max_tokens=1000, max_cost=0.5, a_plugins_setting=True)
    Agent(max_tokens="1000")  # type: ignore[arg-type]
    session.send("?", max_tokens="1000")  # type: ignore[call-overload]
    session.send("?", output=City, max_rounds="3")  # type: ignore[call-overload]
    session.stream("?", max_cost="1")  # type: ignore[call-overload]
    session.resume(max_seconds="1")  # type: ignore[call-overload]
    agent.map(["?"], concurrency="4")  # type: ignore[call-overload]
    agent.usage(by="tenant")  # type: ignore[arg-type]


def tools(endpoint: ScriptedEndpoint, session: Session) -> None:
    def locate(context: ToolContext[City]) -> str:
        return assert_type(context.value, City).name

    agent = Agent(
        tools=[
            locate,
            Tool(locate),
            Toolset(lambda _: [locate]),
            McpTools("a.json"),
            *endpoint.replay(session).tools,
        ]
    )
    assert_type(Workspace(".").equip(agent), Agent)
