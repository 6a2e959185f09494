"""Joins a torch process group with elaunch's timeouts."""

import contextlib
import datetime
import functools
import inspect
import os
import socket
import sys
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any

from elaunch.frameworks.imports import replace_everywhere
from elaunch.frameworks.interface import RankLink
from elaunch.frameworks.private_apis import attach, version_of
from elaunch.frameworks.torch import devices
from elaunch.frameworks.torch import private_apis as apis
from elaunch.protocol.plan import TimeoutConfig, mpi_place
from elaunch.system.network import wait_for_listener

_LOOPBACK = "127.0.0.1"
# gloo is included, so that a collective on a CPU tensor works with and without GPUs.
_GPU_BACKENDS = "cpu:gloo,cuda:nccl"


def adapt(dist: Any, link: RankLink, timeouts: TimeoutConfig) -> None:
    """Set the default timeouts, and record the rendezvous on the status page."""
    c10d, original, original_new = dist.distributed_c10d, dist.init_process_group, dist.new_group
    backstop = datetime.timedelta(seconds=timeouts.collective)
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = backstop

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        link.page.note_group_timeout(_own_timeout(given))
        link.page.set_lifted_rendezvous(0 if _own_timeout(given) else _default_timeout(dist, given))
        with link.rendezvous(_address(given), _own_timeout(given), _place(given)):
            return original(*args, **kwargs)

    @functools.wraps(original_new)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original_new).bind(*args, **kwargs).arguments
        link.page.note_group_timeout(_own_timeout(given))
        return original_new(*args, **kwargs)

    replace_everywhere(original_new, new_group)
    replace_everywhere(original, init_process_group)
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    rendezvous.TCPStore = _on_loopback(rendezvous.TCPStore)


def _own_timeout(given: Mapping[str, Any]) -> float:
    timeout = given.get("timeout")
    return min(timeout.total_seconds(), 1e9) if isinstance(timeout, datetime.timedelta) else 0


def _default_timeout(dist: Any, given: Mapping[str, Any]) -> float:
    only_nccl = (
        str(given.get("backend")).lower() == "nccl" and dist.constants.default_pg_nccl_timeout
    )
    return float((only_nccl or dist.constants.default_pg_timeout).total_seconds())


def _place(given: Mapping[str, Any]) -> tuple[int, int] | None:
    """The rank and the world size, from the sources that torch uses, in its order."""
    if str(given.get("backend")).lower() == "mpi":
        return mpi_place(os.environ)
    query = dict(urllib.parse.parse_qsl(str(given.get("init_method")).partition("?")[2]))
    numbers = []
    for name in ("rank", "world_size"):
        sources = (given.get(name), query.get(name), os.environ.get(name.upper()))
        numbers += [int(str(each)) for each in sources if str(each).isdecimal()][:1]
    return (numbers[0], numbers[1]) if len(numbers) == 2 and numbers[0] < numbers[1] else None


def _address(given: Mapping[str, Any]) -> str:
    if given.get("store") is not None:
        return "the script's own store"
    if (method := given.get("init_method")) not in (None, "env://"):
        return str(method)
    return f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"


def _on_loopback(store: Callable[..., Any]) -> Callable[..., Any]:
    """Bind the store to loopback. It has no authentication, and would listen on all addresses."""

    def create(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("is_master") and kwargs.get("host_name") == _LOOPBACK:
            # The port is taken if this process has the store already; torch then shares that one.
            with contextlib.suppress(OSError):
                listener = socket.create_server((_LOOPBACK, kwargs["port"]), backlog=4096)
                kwargs["master_listen_fd"] = listener.detach()
                if version_of("torch") < (2, 8):  # Its libuv server refuses an existing socket.
                    kwargs["use_libuv"] = False
        elif kwargs.get("is_master") is False and {"host_name", "port"} <= kwargs.keys():
            wait_for_listener(kwargs["host_name"], kwargs["port"])
        return store(*args, **kwargs)

    return create


def join(link: RankLink, timeouts: TimeoutConfig) -> Any:
    """Join the default group, unless the script has, and return this rank's device."""
    import torch

    dist: Any = torch.distributed
    device = devices.choose(torch, link)
    if dist.is_initialized():
        return device
    options: dict[str, Any] = {}
    if link.rank_context is None:  # Under a launcher, the probe has set the default.
        options["timeout"] = datetime.timedelta(seconds=timeouts.collective)
    if "RANK" not in os.environ:
        options.update(store=dist.HashStore(), rank=0, world_size=1)
    if device.type == "cuda":
        # `device_id` is not passed. With it, the ranks outside a new group would split NCCL's
        # communicator, and would wait forever if the group's members ask for gloo and so do not
        # split.
        dist.init_process_group(_GPU_BACKENDS, **options)
        attach(apis.BACKEND_NAME, lambda: _report_backend_as_nccl(dist))
    else:
        dist.init_process_group("gloo", **options)
    return device


@functools.cache
def _report_backend_as_nccl(dist: Any) -> None:
    """Libraries choose a tensor's device by `get_backend() == "nccl"`.

    torch's own record keeps both back ends, so that new groups inherit both.
    """
    original = dist.get_backend

    @functools.wraps(original)
    def get_backend(group: Any = None) -> Any:
        name = original(group)
        return dist.Backend.NCCL if name == _GPU_BACKENDS else name

    replace_everywhere(original, get_backend)
