"""Reads how many bytes each TCP connection has carried, as `ss` does.

/proc/PID/io leaves out `send` and `recv`, with which Python and most libraries use the network.
"""

import contextlib
import socket
import struct
from collections.abc import Container, Iterator

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INET_DIAG_INFO = 2
_CONNECTED = 0xFFF & ~(1 << 6 | 1 << 10)  # every state but TIME_WAIT and LISTEN
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2
_PORTS, _INODE = struct.Struct("!4xHH"), struct.Struct("=68xI")  # in an inet_diag_msg
_ATTRIBUTE = struct.Struct("=HH")  # rtattr
_BYTES = struct.Struct("=120xQQ")  # tcp_info's bytes_acked and bytes_received
_TIMEOUT = 2.0


def bytes_by_inode(ignored_ports: Container[int]) -> dict[int, int]:
    """Covers this network namespace. It is empty if the kernel has no socket diagnostics."""
    totals = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError):
            for message in _dump(family):
                if not any(port in ignored_ports for port in _PORTS.unpack_from(message)):
                    totals[_INODE.unpack_from(message)[0]] = _bytes_of(message[_INODE.size :])
    return totals


def _dump(family: int) -> Iterator[bytes]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _CONNECTED)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(_TIMEOUT)
        kernel.send(header + request)
        while True:
            data, offset = kernel.recv(1 << 16), 0
            while offset < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, offset)
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                yield data[offset + _HEADER.size : offset + length]
                offset += _aligned(length)


def _bytes_of(attributes: bytes) -> int:
    while len(attributes) >= _ATTRIBUTE.size:
        length, kind = _ATTRIBUTE.unpack_from(attributes)
        if kind == _INET_DIAG_INFO and length >= _ATTRIBUTE.size + _BYTES.size:
            return sum(_BYTES.unpack_from(attributes, _ATTRIBUTE.size))
        attributes = attributes[max(_ATTRIBUTE.size, _aligned(length)) :]
    return 0


def _aligned(length: int) -> int:
    return (length + 3) & ~3
