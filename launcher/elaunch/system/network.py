"""Resolves host names, finds this host's addresses, and checks that other hosts answer."""

import contextlib
import ipaddress
import re
import socket
import time
from typing import NamedTuple

_LISTENER_TIMEOUT = 3.0  # after this long, the framework's own back-off adds little delay
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02

_ENDPOINT = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::(\d{1,5}))?", re.ASCII)
_CONNECT_TIMEOUT = 3.0


def wait_for_listener(host: str, port: int) -> None:
    """Poll briefly until the port accepts connections, which avoids a client's slow back-off."""
    deadline, pause = time.monotonic() + _LISTENER_TIMEOUT, _FIRST_PAUSE
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), _LISTENER_TIMEOUT).close()
            return
        except ConnectionRefusedError:
            time.sleep(pause)
            pause = min(pause * 1.3, _LONGEST_PAUSE)
        except (OSError, OverflowError, UnicodeError):
            return  # the framework will report the error


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class HostUnreachable(OSError):
    """A host cannot be reached. The message says why."""


def parse_endpoint(text: str, default_port: int) -> Endpoint:
    """Parse `host`, `host:port` or `[IPv6]:port`. Raises ValueError."""
    match = _ENDPOINT.fullmatch(text.strip())
    if not match or int(match[3] or 0) > 65535:
        raise ValueError(text)
    return Endpoint(match[1] or match[2], int(match[3]) if match[3] else default_port)


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def resolve(host: str) -> str:
    """The host's address. IPv4 is preferred, since gloo and NCCL have the least trouble with it."""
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
    """This host's address on the route to `address`. No packet is sent."""
    with (
        contextlib.suppress(OSError),
        socket.socket(family_of(address), socket.SOCK_DGRAM) as probe,
    ):
        probe.connect((address, 9))
        return str(probe.getsockname()[0])
    return None


def reach(endpoint: Endpoint) -> tuple[Endpoint, str]:
    """Connect, and return the resolved endpoint and the local address. Raises HostUnreachable."""
    target = Endpoint(resolve(endpoint.host), endpoint.port)
    try:
        with socket.create_connection(target, _CONNECT_TIMEOUT) as connection:
            return target, str(connection.getsockname()[0])
    except ConnectionRefusedError:
        raise HostUnreachable("nothing listens on that port") from None
    except TimeoutError:
        raise HostUnreachable("it does not answer; is it down, or behind a firewall?") from None
    except OSError as error:
        raise HostUnreachable(str(error.strerror).lower()) from None


def interface_of(address: str) -> str | None:
    return next((name for name, own in _addresses() if own == address), None)


def outward_address() -> str | None:
    """The address of the default route's interface, or else any address except loopback."""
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
