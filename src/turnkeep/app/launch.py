"""Running the app as the whole of a process."""

import asyncio
import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from turnkeep import TurnkeepError
from turnkeep.app.chat_app import ChatApp

# While a thread imports the SDK, each step of a keystroke waits this long for its turn.
_THREAD_SWITCH_SECONDS = 0.0005


def run(app: ChatApp) -> None:
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    asyncio.run(_run(app))


async def _run(app: ChatApp) -> None:
    agent = app.agent  # Set-up may put a derived one in its place.
    gc.disable()
    warming = asyncio.create_task(_warm_up(app))
    try:
        with _logged_to(app):
            await app.run_async()
    finally:
        warming.cancel()
        await agent.aclose()
        await app.sessions.leave()


async def _warm_up(app: ChatApp) -> None:
    """A collection that walks the SDK's classes stalls the screen, so none ever does."""
    try:
        await app.opened.wait()
        with suppress(TurnkeepError):  # The first turn will say what is wrong.
            await app.agent.awarm_up()
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _logged_to(app: ChatApp) -> Iterator[None]:
    """Warnings go into the conversation, each once. On standard error they would tear it."""
    loop, seen = asyncio.get_running_loop(), set[str]()

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if (words := record.getMessage()) not in seen:
                seen.add(words)
                loop.call_soon_threadsafe(app.call_later, app.say, words, "warning")

    root = logging.getLogger()
    earlier, root.handlers = root.handlers, [Handler(logging.WARNING)]
    try:
        yield
    finally:
        root.handlers = earlier
