"""Tracks the peer of each send and receive, and which of them the rank is blocked in.

gloo's flight recorder omits sends and receives, and NCCL's has no entry until the two ranks are
connected. Every way to send or receive from Python ends in a method of `ProcessGroup`.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from elaunch.frameworks import unwinding
from elaunch.frameworks.torch import untraced
from elaunch.frameworks.unusual_calls import UnusualCalls
from elaunch.system.status_page import StatusPage


class Transfer(NamedTuple):
    name: str  # `send` or `recv`
    group: str
    peer: int | None  # its rank in the group, or None for a receive from any rank
    tag: int


class TransferTracker:
    def __init__(self, page: StatusPage, unusual: UnusualCalls) -> None:
        self.count = 0
        self._page, self._unusual = page, unusual
        self._blocked: dict[int, Transfer] = {}  # by thread
        # By the id of the work object. It holds the tensors, so it must not be kept alive.
        self._unawaited: dict[int, tuple[Transfer, weakref.ref[Any]]] = {}

    def blocked_in(self) -> dict[int, Transfer]:
        """Return the transfers that threads are issuing or waiting for, by thread."""
        return self._blocked.copy()

    def unawaited(self) -> list[Transfer]:
        """Return the transfers that the script has started, and has not yet waited for."""
        return [transfer for transfer, _ in self._unawaited.copy().values()]

    def watch_waits(self, torch: Any) -> None:
        work_class = torch._C._distributed_c10d.Work
        original, page, unusual = work_class.wait, self._page, self._unusual
        blocked, unawaited = self._blocked, self._unawaited

        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            if known := unawaited.pop(id(self), None):
                blocked[threading.get_ident()] = known[0]
            try:
                finished = original(self, *args, **kwargs)
            finally:
                if known:
                    blocked.pop(threading.get_ident(), None)
            page.beat()
            unwinding.note_collective()
            unusual.end()
            return finished

        untraced.replace(work_class, "wait", wait, torch)

    def watch_calls(self, torch: Any) -> None:
        group_class = torch._C._distributed_c10d.ProcessGroup
        calls = {
            "send": self._tracked(group_class.send, "send", "dstRank"),
            "recv": self._tracked(group_class.recv, "recv", "srcRank"),
            "recv_anysource": self._tracked(group_class.recv_anysource, "recv", None),
        }
        for name, call in calls.items():
            untraced.replace(group_class, name, call, torch)

    def _tracked(
        self, original: Callable[..., Any], name: str, peer_argument: str | None
    ) -> Callable[..., Any]:
        blocked, unawaited = self._blocked, self._unawaited

        def issue(group: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                peer = None
                if peer_argument:
                    peer = int(args[1] if len(args) > 1 else kwargs[peer_argument])
                tag = int(kwargs["tag"] if "tag" in kwargs else args[-1])
                transfer = Transfer(name, group.group_name, peer, tag)
            except Exception:  # The group has no name, or torch will refuse the arguments.
                transfer = None
            if transfer is None:
                return original(group, *args, **kwargs)
            thread = threading.get_ident()
            blocked[thread] = transfer  # NCCL blocks here until it has connected to the peer.
            try:
                work = original(group, *args, **kwargs)
            finally:
                blocked.pop(thread, None)
            self.count += 1
            if work is not None:  # NCCL has one work object for a whole batch.
                key = id(work)
                unawaited[key] = transfer, weakref.ref(work, lambda _: unawaited.pop(key, None))
            return work

        return issue
