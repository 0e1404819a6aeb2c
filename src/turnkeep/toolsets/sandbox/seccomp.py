"""A filter for the system calls that reach past mounts and namespaces.

A read-only mount does not stop a connection to a Unix socket in it, and io_uring can open one too.
"""

import errno
import platform
import socket
import struct

# The audit code, then the numbers of socket, socketpair, and the three calls on keyrings.
_MACHINES = {
    "x86_64": (0xC000003E, 41, 53, (248, 249, 250)),
    "aarch64": (0xC00000B7, 198, 199, (217, 218, 219)),
}
_IO_URING_SETUP, _X32_CALLS = 425, 0x40000000
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _MACHINE, _FAMILY, _TYPE = 0, 4, 16, 24  # Offsets in struct seccomp_data.


def program() -> bytes | None:
    """Classic BPF, or None for a processor whose call numbers are not listed."""
    if platform.machine() not in _MACHINES:
        return None
    machine, make_socket, make_pair, keyrings = _MACHINES[platform.machine()]
    families = socket.AF_INET, socket.AF_INET6, 16  # The last is netlink. All are per namespace.
    # An instruction, its operand, and where to go if it holds and if not. A string is a label.
    lines: list[str | tuple[int, int, str, str]] = [
        (_LOAD, _MACHINE, "", ""),
        (_IF_EQUAL, machine, "", "deny"),
        (_LOAD, _NUMBER, "", ""),
        (_IF_AT_LEAST, _X32_CALLS, "deny", ""),
        *((_IF_EQUAL, number, "deny", "") for number in (_IO_URING_SETUP, *keyrings)),
        (_IF_EQUAL, make_socket, "socket", ""),
        (_IF_EQUAL, make_pair, "", "allow"),
        # Half of a datagram pair can be pointed at any socket.
        (_LOAD, _TYPE, "", ""),
        (_AND, 0xF, "", ""),
        (_IF_EQUAL, socket.SOCK_STREAM, "allow", ""),
        (_IF_EQUAL, socket.SOCK_SEQPACKET, "allow", "deny"),
        "socket",
        (_LOAD, _FAMILY, "", ""),
        *((_IF_EQUAL, family, "allow", "") for family in families),
        "deny",
        (_RETURN, 0x00050000 | errno.EPERM, "", ""),
        "allow",
        (_RETURN, 0x7FFF0000, "", ""),
    ]
    labels: dict[str, int] = {}
    steps: list[tuple[int, int, str, str]] = []
    for line in lines:
        if isinstance(line, str):
            labels[line] = len(steps)
        else:
            steps.append(line)
    return b"".join(
        struct.pack("HBBI", code, labels.get(yes, at) - at, labels.get(no, at) - at, operand)
        for at, (code, operand, yes, no) in enumerate(steps, 1)
    )
