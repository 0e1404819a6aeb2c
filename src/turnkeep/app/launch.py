"""Running the app as the whole of a process."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from queue import SimpleQueue

from textual import constants

from turnkeep import TurnkeepError
from turnkeep.app.chat_app import ChatApp

# While a thread imports the SDK, each step of a keystroke waits this long for its turn.
_THREAD_SWITCH_SECONDS = 0.0005
_SECONDS_BETWEEN_WARNINGS = 0.25
# A terminal that cannot save its title is at least not left saying "Working".
_SAVE_TITLE, _RESTORE_TITLE = "\x1b[22;2t", "\x1b]2;\x1b\\\x1b[23;2t"


def run(make_app: Callable[[], ChatApp]) -> ChatApp:
    """Whatever is logged meanwhile goes into the conversation, and not across the screen."""
    logged = SimpleQueue[logging.LogRecord]()
    root = logging.getLogger()
    earlier, root.handlers = root.handlers, [QueueHandler(logged)]
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    gc.disable()
    print(_SAVE_TITLE, end="", flush=True)
    try:
        app = make_app()
        if sys.platform != "win32" and not constants.DRIVER:
            from turnkeep.app.terminal import Driver

            app.driver_class = Driver
        asyncio.run(_run(app, logged))
    finally:
        print(_RESTORE_TITLE, end="", flush=True)
        gc.enable()
        root.handlers = earlier
    return app


async def _run(app: ChatApp, logged: SimpleQueue[logging.LogRecord]) -> None:
    agent = app.agent  # Set-up may put a derived one in its place.
    chores = [asyncio.create_task(each) for each in (_warm_up(app), _show_warnings(app, logged))]
    with suppress(NotImplementedError):  # Windows
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, app.exit)
    try:
        await app.run_async()
        await app.leave()
    finally:
        for chore in chores:
            chore.cancel()
        await agent.aclose()
        if app.workspace:
            app.workspace.close()


async def _warm_up(app: ChatApp) -> None:
    """A collection that walks the SDK's classes stalls the screen, so none ever does."""
    await app.opened.wait()
    try:
        with suppress(TurnkeepError):  # The first turn will say what is wrong.
            await app.agent.awarm_up()
    finally:
        gc.freeze()
        gc.enable()


async def _show_warnings(app: ChatApp, logged: SimpleQueue[logging.LogRecord]) -> None:
    await app.opened.wait()
    seen = set[str]()
    while True:
        while not logged.empty():
            if (words := logged.get().getMessage().partition("\n")[0]) not in seen:
                seen.add(words)
                app.call_later(app.say, words, "warning")
        await asyncio.sleep(_SECONDS_BETWEEN_WARNINGS)
