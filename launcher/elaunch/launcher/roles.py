"""Whether this node is the head: by its rank, or else by owning the endpoint's address."""

import contextlib
import socket
import time
from dataclasses import dataclass

from elaunch.launcher import token
from elaunch.launcher.context import LauncherContext
from elaunch.launcher.placement import JoinSettings
from elaunch.protocol.errors import UsageError
from elaunch.protocol.plan import LOOPBACK
from elaunch.system import network


@dataclass(frozen=True)
class HeadLock:
    address: str
    port: int
    token: str


def claim_head(
    context: LauncherContext, meeting: JoinSettings, holding: contextlib.ExitStack
) -> HeadLock | None:
    """None if this node is to join another. Nothing of a running job is touched."""
    if meeting.rank:
        return None
    (host, port), address = meeting.endpoint, meeting.address
    if address is None or meeting.rank is None:
        found = _resolved(context, host)
        if not network.is_own(found):
            if meeting.rank is None:
                return None
            _require_no_other_head(meeting)
        address = address or _address_behind(host, found)
    # A name in the network's own namespace settles it between launchers that start together.
    lock = holding.enter_context(socket.socket(socket.AF_UNIX))
    try:
        lock.bind(f"\0elaunch-head-{port}")
    except OSError:
        if meeting.rank is None:
            return None
        raise UsageError(
            f"port {port} is taken by another head of elaunch's. To join it, give this node "
            "another --node-rank (nodes.rank); for another job, choose another port"
        ) from None
    try:
        listening = address if address == LOOPBACK else ""
        socket.create_server((listening, port), family=network.family_of(address)).close()
    except OSError as error:
        raise UsageError(
            f"cannot listen on port {port}: {str(error.strerror).partition(' (')[0].lower()}. "
            "Choose another in --rdzv-endpoint (nodes.endpoint), on every node"
        ) from None
    return HeadLock(address, port, token.of_cluster(create=True))


def owns_endpoint(meeting: JoinSettings) -> bool:
    with contextlib.suppress(network.HostUnreachable):
        return network.is_own(network.resolve(meeting.endpoint.host))
    return False


def _require_no_other_head(meeting: JoinSettings) -> None:
    """A second one would take checkpoint.url from the first."""
    with contextlib.suppress(network.HostUnreachable):
        network.reach(meeting.endpoint)
        raise UsageError(
            f"this node has rank 0, but another host already answers at {meeting.endpoint}. To "
            "join that head, give another --node-rank (nodes.rank) or none; if that is only a "
            "proxy for this host, give --local-addr"
        )


def _resolved(context: LauncherContext, host: str) -> str:
    since = time.monotonic()
    while True:
        try:
            return network.resolve(host)
        except network.HostUnreachable as error:
            context.idle(f"the head: {error}", since, has_run=False)


def _address_behind(host: str, found: str) -> str:
    """Ours, as the other nodes can reach it. To us, `host` is `found`."""
    if found in ("0.0.0.0", "::"):
        return network.outward_address() or LOOPBACK
    if not network.is_loopback(found):
        # It may be a balancer's, or that of the head that this one replaces.
        own = found if network.is_own(found) else network.route_to(found)
        return own or network.outward_address() or LOOPBACK
    # Many a host has its own name on loopback, which is not what the others get for it.
    return LOOPBACK if host in (found, "localhost") else network.outward_address() or LOOPBACK
