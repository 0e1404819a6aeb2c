"""Sockets that a forked child lets go of. While it held one, a cancel would not hang up."""

import os
import socket
import weakref
from pathlib import Path

from aiohttp import AddrInfoType

_made: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def new_socket(address: AddrInfoType) -> socket.socket:
    _made.add(made := socket.socket(*address[:3]))
    return made


def _let_go() -> None:
    """The numbers stay taken, since the objects that own them live on in the child."""
    with Path(os.devnull).open("rb") as nothing:
        for number in {each.fileno() for each in _made} - {-1}:
            os.dup2(nothing.fileno(), number, inheritable=False)
    _made.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
