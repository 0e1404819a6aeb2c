"""Workers in processes of their own, and, through Linux's namespaces, on machines of their own."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

import click

from benchmarks.store.harness import fresh_store, throwaway_postgres

_NEW_HOST_NAME, _NEW_NETWORK = 0x04000000, 0x40000000

# A fork of a process that has the libraries loaded starts in milliseconds.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["__main__", "anthropic", "psycopg", "anthropic_plugins"])

store_option = click.option(
    "--store", "kind", type=click.Choice(["postgres", "sqlite"]), default="postgres"
)


def start(function, *arguments):
    process = processes.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


@contextmanager
def cluster(kind):
    """A store, a folder, and, if it has a server, a function that crashes and restarts that."""
    with fresh_store(None) as (store, folder), ExitStack() as stack:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the server would stay.
        restart = None
        if kind == "postgres":
            store, restart = stack.enter_context(throwaway_postgres())
        try:
            yield store, folder, restart
        finally:
            for process in processes.active_children():
                process.kill()
                process.join()


def move_to_another_host():
    """Under a host name of its own, nobody can tell that this process has died."""
    _unshare(_NEW_HOST_NAME)
    socket.sethostname(f"host-{os.getpid()}")


def move_to_another_network(ports):
    """For this thread and those it starts. They still reach these loopback ports, by a relay."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()  # It stays behind.
    _unshare(_NEW_NETWORK)
    for command in ("link set lo up", "rule add pref 2 lookup local", "rule del pref 0"):
        subprocess.run(["ip", *command.split()], check=True)
    for port in ports:
        server = asyncio.start_server(_relay, sock=socket.create_server(("127.0.0.1", port)))
        asyncio.run_coroutine_threadsafe(server, loop).result()


@contextmanager
def cut_off(process, port):
    """In that process's own network, packets to and from the port vanish, with no reset."""
    network = f"/proc/{process.pid}/ns/net"
    if os.path.samefile(network, "/proc/self/ns/net"):  # noqa: PTH121
        raise click.ClickException("That worker has no network of its own.")

    def rules(action):
        for end in ("dport", "sport"):
            rule = f"ip rule {action} pref 1 {end} {port} blackhole"
            subprocess.run(["nsenter", f"--net={network}", *rule.split()], check=True)

    rules("add")
    yield
    rules("del")


def _unshare(flags):
    if ctypes.CDLL(None).unshare(flags):
        raise click.ClickException("A namespace could not be made. It takes Linux and root.")


async def _relay(reader, writer):
    async def pump(source, sink):
        with suppress(OSError), closing(sink):
            while data := await source.read(65536):
                sink.write(data)

    with suppress(OSError), closing(writer):
        back, onward = await asyncio.open_connection(*writer.get_extra_info("sockname"))
        await asyncio.gather(pump(reader, onward), pump(back, writer))
