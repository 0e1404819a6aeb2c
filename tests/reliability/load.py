"""Many sessions at once, and many turns in a row. Tests and benchmarks both run them."""

import asyncio
import threading
from contextlib import suppress

from support import get_weather

from turnkeep import ProviderError
from turnkeep.testing import Raw, Script, thinking, tool_use


def prompt_of(request):
    return request.body["messages"][-1]["content"][-1].get("text")


async def stream_all_at_once(endpoint, agent, count):
    """No reply may go past its first block until every reader has had one. Returns their texts."""
    all_begun, begun = threading.Event(), set()

    class Gated(Script):
        def cut(self, whole):
            assert whole == "Echo: " or all_begun.wait(600)
            return super().cut(whole)

    async def converse(number):
        session, pieces = await agent.asession(f"s{number}"), []
        async for event in session.astream(f"{number} " * 40):
            if event.type == "text":
                pieces.append(event.text)
                begun.add(number)
            if len(begun) == count:
                all_begun.set()
        return "".join(pieces)

    endpoint.responder = lambda request: Gated(["Echo: ", prompt_of(request)])
    try:
        return await asyncio.gather(*map(converse, range(count)))
    finally:
        all_begun.set()


SCRIPTS = {
    "call": lambda: Script([thinking("Hm"), tool_use("get_weather", {"city": "Oslo"})]),
    "cut": lambda: Script(["Half"], fault="cut"),
    "drop": lambda: Script(["Half"], fault="drop"),
    "refused": lambda: Raw.error(403, "permission_error", "No"),
    "cancel": lambda: Script(["Half"], fault="stall", at="content_block_stop"),
}
TEN_TURNS = ("Hi", "call", "cut", "Hi", "cancel", "call", "drop", "refused", "call", "Hi")


def take_ten_turns(endpoint, agent, session_id):
    """In a new session and on a derived agent, as a service would, and with each way to end."""
    endpoint.responder = lambda r: SCRIPTS.get(prompt_of(r), lambda: Script(["Fine"]))()
    session = agent.derive(tools=[get_weather], max_retries=0).session(session_id)
    for prompt in TEN_TURNS:
        with suppress(ProviderError), session.stream(prompt) as stream:
            next(stream) if prompt == "cancel" else list(stream)
    assert session.messages[-1]["content"] == "Fine"
    endpoint.requests.clear()
