"""Joining a torch process group, with elaunch's timeouts."""

import contextlib
import datetime
import functools
import inspect
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from elaunch.errors import UsageError
from elaunch.plan import Timeouts
from elaunch.worker.link import Link

_LOOPBACK = "127.0.0.1"


def adapt(dist: Any, link: Link, timeouts: Timeouts) -> None:
    """Set the default timeouts, and show the rendezvous on the page."""
    if not dist.is_available():
        return
    c10d, original = dist.distributed_c10d, dist.init_process_group
    backstop = datetime.timedelta(seconds=timeouts.collective)
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = backstop

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        own = inspect.signature(original).bind(*args, **kwargs).arguments.get("timeout")
        with link.rendezvous(own.total_seconds() if isinstance(own, datetime.timedelta) else 0):
            return original(*args, **kwargs)

    dist.init_process_group = c10d.init_process_group = init_process_group
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous")
    if hasattr(rendezvous, "TCPStore"):
        rendezvous.TCPStore = _on_loopback(rendezvous.TCPStore)


def _on_loopback(store: Callable[..., Any]) -> Callable[..., Any]:
    """torch's store has no authentication and listens everywhere, whatever address it is given."""

    def create(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("is_master") and kwargs.get("host_name") == _LOOPBACK:
            # The port is taken if this process has the store already; torch then shares that one.
            with contextlib.suppress(OSError):
                listener = socket.create_server((_LOOPBACK, kwargs["port"]), backlog=4096)
                kwargs["master_listen_fd"] = listener.detach()
        return store(*args, **kwargs)

    return create


def join(link: Link, timeouts: Timeouts) -> Any:
    """Join the default group, unless the script has, and return this rank's device."""
    import torch

    from elaunch.worker import ddp

    dist: Any = torch.distributed
    ddp.pin_buckets()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        local_rank, gpus = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
        if local_rank >= gpus:
            raise UsageError(
                f"local rank {local_rank} has no GPU: this node shows {gpus}, and NCCL cannot "
                "share one between ranks. Set workers.per_node=gpu, or hide the GPUs with "
                "CUDA_VISIBLE_DEVICES= to train on the CPU"
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    if dist.is_initialized():
        return device
    options: dict[str, Any] = {}
    if link.seat is None:  # otherwise the probe has set the default
        options["timeout"] = datetime.timedelta(seconds=timeouts.collective)
    if "RANK" not in os.environ:
        options.update(store=dist.HashStore(), rank=0, world_size=1)
    if device.type == "cuda":
        # gloo as well, so that a collective on a CPU tensor works on both kinds of machine.
        dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device, **options)
    else:
        dist.init_process_group("gloo", **options)
    return device
