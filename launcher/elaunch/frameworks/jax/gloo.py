"""Chooses the address on which JAX's CPU collectives listen.

JAX ignores GLOO_SOCKET_IFNAME, and uses the host's name, which may not resolve.
"""

import os
import socket
import sys
from typing import Any

from elaunch.protocol.errors import UsageError

_VARIABLE = "GLOO_SOCKET_IFNAME"


def use_torchs_interface() -> None:
    native: Any = sys.modules["jax._src.lib"]._jax
    original = native.make_gloo_tcp_collectives

    def make_gloo_tcp_collectives(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 or kwargs.get("hostname") or kwargs.get("interface"):
            return original(*args, **kwargs)
        interface = os.environ.get(_VARIABLE, "").partition(",")[0]
        try:
            return original(*args, **kwargs | {"interface": interface or None})
        except RuntimeError as error:
            raise UsageError(_explain(interface)) from error

    native.make_gloo_tcp_collectives = make_gloo_tcp_collectives


def _explain(interface: str) -> str:
    host, names = socket.gethostname(), ", ".join(name for _, name in socket.if_nameindex())
    if interface:
        return (
            f"JAX cannot listen on {interface}, which {_VARIABLE} names: {host} has no such "
            f"interface with an address. Set it to one of {names}"
        )
    return (
        f"JAX cannot listen for the other ranks, because the host name {host} does not resolve to "
        f"an address of this host. Add it to /etc/hosts, or set {_VARIABLE} to one of {names}"
    )
