"""Hosts' names and addresses."""

import contextlib
import ipaddress
import re
import socket
import time
from typing import NamedTuple

_PATIENCE = 3.0  # past this, a back-off adds little
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02


def wait_for_listener(host: str, port: int) -> None:
    deadline, pause = time.monotonic() + _PATIENCE, _FIRST_PAUSE
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), _PATIENCE).close()
            return
        except ConnectionRefusedError:
            time.sleep(pause)
            pause = min(pause * 1.3, _LONGEST_PAUSE)
        except (OSError, OverflowError, UnicodeError):
            return  # the framework says what is wrong


_ENDPOINT = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::(\d{1,5}))?", re.ASCII)
_CONNECT_TIMEOUT = 3.0


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class HostUnreachable(OSError):
    """Its text says why."""


def parse_endpoint(text: str, default_port: int) -> Endpoint:
    """Raises ValueError."""
    match = _ENDPOINT.fullmatch(text.strip())
    if not match or int(match[3] or 0) > 65535:
        raise ValueError(text)
    return Endpoint(match[1] or match[2], int(match[3]) if match[3] else default_port)


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def resolve(host: str) -> str:
    """IPv4 if it has such an address, since gloo and NCCL then have the least trouble."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise HostUnreachable(f"the name {host} does not resolve") from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def is_own(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(family_of(address)) as probe:
        probe.bind((address, 0))
        return True
    return False


def route_to(address: str) -> str | None:
    """This host's address on the way there. No packet is sent."""
    with (
        contextlib.suppress(OSError),
        socket.socket(family_of(address), socket.SOCK_DGRAM) as probe,
    ):
        probe.connect((address, 9))
        return str(probe.getsockname()[0])
    return None


def reach(endpoint: Endpoint) -> tuple[Endpoint, str]:
    """Where it listens, by number, and this host's address as it sees it. Raises Unreachable."""
    target = Endpoint(resolve(endpoint.host), endpoint.port)
    try:
        with socket.create_connection(target, _CONNECT_TIMEOUT) as connection:
            return target, str(connection.getsockname()[0])
    except ConnectionRefusedError:
        raise HostUnreachable("nothing listens on that port") from None
    except TimeoutError:
        raise HostUnreachable("no answer comes; is it down, or behind a firewall?") from None
    except OSError as error:
        raise HostUnreachable(str(error.strerror).lower()) from None


def interface_of(address: str) -> str | None:
    return next((name for name, own in _addresses() if own == address), None)


def outward_address() -> str | None:
    """Of the default route's interface, or else of any but loopback."""
    default = None
    with contextlib.suppress(OSError), open("/proc/net/route") as routes:
        default = next((f[0] for f in map(str.split, routes) if f[1] == "00000000"), None)
    found = [(name, own) for name, own in _addresses() if ":" not in own and not is_loopback(own)]
    return min(found, key=lambda each: each[0] != default)[1] if found else None


def _addresses() -> list[tuple[str, str]]:
    import psutil

    return [
        (name, each.address)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6)
    ]
