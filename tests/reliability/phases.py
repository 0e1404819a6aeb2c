"""Each phase in which a turn can be waiting, held open until the turn is cancelled."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from turnkeep import ProviderError, Tool
from turnkeep.testing import Raw, tool_use

PATIENCE = 20


def eventually(condition):
    """For what gives no signal, such as a thread that ends or a socket that closes."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def sockets_to(url):
    """This process's client sockets to the URL's port, with the state of each."""
    port = int(url.rpartition(":")[2])
    found = psutil.Process().net_connections("tcp4")
    return {each.fd: each.status for each in found if each.raddr and each.raddr.port == port}


@dataclass
class Phase:
    """A turn sent with `options` gets as far as the phase, and stays there."""

    options: dict
    reached: Callable[[], bool]
    """Blocks until it is there."""
    let_go: Callable[[], bool] = lambda: True
    """Blocks until what the turn held there is closed."""


@contextmanager
def connecting(endpoint, make_agent):
    """A listener whose backlog is full answers no handshake."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with socket.create_connection(listener.getsockname()):
            agent, options = make_agent(), {"base_url": url, "max_retries": 0}
            with suppress(ProviderError):  # Discovery gives up, and is not tried again at once.
                agent.session().send("Hi", timeout=0.01, **options)

            def is_connecting():
                return psutil.CONN_SYN_SENT in sockets_to(url).values()

            reached, closed = is_connecting, lambda: not is_connecting()
            yield agent, Phase(options, lambda: eventually(reached), lambda: eventually(closed))


@contextmanager
def discovery(endpoint, make_agent):
    asked, over = threading.Event(), threading.Event()

    def list_late(_):
        asked.set()
        over.wait(PATIENCE)
        return Raw({"data": endpoint.models})

    def closed():
        is_closed = eventually(lambda: not sockets_to(endpoint.url))
        over.set()
        return is_closed

    endpoint.routes["/v1/models"] = list_late
    yield make_agent(model=None, profile="generic"), Phase({}, lambda: asked.wait(PATIENCE), closed)


def _stalled(endpoint):
    number = len(endpoint.requests) + 1
    return Phase(
        {},
        lambda: endpoint.wait_for_request(number).waiting.wait(PATIENCE),
        lambda: endpoint.wait_for_request(number).hung_up.wait(PATIENCE),
    )


@contextmanager
def headers(endpoint, make_agent):
    yield make_agent(), _stalled(endpoint.reply("Late", header_delay=600))


@contextmanager
def silence(endpoint, make_agent):
    yield make_agent(), _stalled(endpoint.reply("Half", fault="stall", at="content_block_stop"))


@contextmanager
def back_off(endpoint, make_agent):
    number = len(endpoint.requests) + 1
    endpoint.fail(429, "rate_limit_error", retry_after="55")

    def reached():
        endpoint.wait_for_request(number)
        time.sleep(0.05)  # Nothing shows that the refusal was read. Too soon is only another phase.
        return True

    yield make_agent(), Phase({}, reached)


@contextmanager
def async_tool(endpoint, make_agent):
    running, stopped = threading.Event(), threading.Event()

    async def wait() -> None:
        running.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    endpoint.reply(tool_use("wait"))
    phase = Phase({}, lambda: running.wait(PATIENCE), lambda: stopped.wait(PATIENCE))
    yield make_agent(tools=[wait]), phase


@contextmanager
def sync_tool(endpoint, make_agent):
    running, over = threading.Event(), threading.Event()

    def wait() -> None:
        running.set()
        over.wait()

    endpoint.reply(tool_use("wait"))
    try:
        yield make_agent(tools=[wait]), Phase({}, lambda: running.wait(PATIENCE))
    finally:
        over.set()


@contextmanager
def approval(endpoint, make_agent):
    asked = threading.Event()

    async def approve(_):
        asked.set()
        await asyncio.Event().wait()

    endpoint.reply(tool_use("pay"))
    tool = Tool(lambda: "paid", name="pay", approval=True)
    yield make_agent(tools=[tool], approve=approve), Phase({}, lambda: asked.wait(PATIENCE))


PHASES = (connecting, discovery, headers, silence, back_off, async_tool, sync_tool, approval)
