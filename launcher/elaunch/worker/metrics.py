"""Sampling the metrics that `commit` gets, waiting for a device only at the loop's last step."""

import functools
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from elaunch.errors import UsageError
from elaunch.events import Measured
from elaunch.worker.link import Link

_INTERVAL = 0.1

Pending = Callable[[], float | None]  # None until the value has arrived


class Meter:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._due = 0.0
        self._names: set[str] = set()
        self._sent_step = 0
        self._pending: tuple[int, int | None, dict[str, Pending]] | None = None

    def offer(self, step: int, total: int | None, metrics: dict[str, Any]) -> None:
        # A metric that comes only now and then, such as an evaluation's, is always taken.
        rare = metrics.keys() != self._names
        if self._pending:
            self._send_if_ready()
        if step == total:
            self.finish(step, total, metrics)
        elif rare or (not self._pending and time.monotonic() >= self._due):
            self._take(step, total, {name: _fetch(name, it) for name, it in metrics.items()})

    def finish(self, step: int, total: int | None, metrics: dict[str, Any]) -> None:
        """The last step's are the run's result, and no later commit would send them."""
        if step != self._sent_step:
            self._take(step, total, {name: _wait_for(name, it) for name, it in metrics.items()})

    def _take(self, step: int, total: int | None, fresh: dict[str, Pending]) -> None:
        earlier = self._pending[2] if self._pending else {}
        self._pending = step, total, earlier | fresh
        self._names, self._due = set(fresh), time.monotonic() + _INTERVAL
        self._send_if_ready()

    def _send_if_ready(self) -> None:
        assert self._pending
        step, total, fetches = self._pending
        values = {}
        for name, fetch in fetches.items():
            try:
                value = fetch()
            except RuntimeError:
                continue  # a JAX array that was donated since
            if value is None:
                return
            values[name] = value
        self._pending, self._sent_step = None, step
        self._link.send(Measured(step, total, values))


def read(metrics: dict[str, Any]) -> dict[str, float]:
    """The values, waiting for the device if need be."""
    return {name: _number(name, value) for name, value in metrics.items()}


def keep(value: Any) -> Any:
    """A scalar in a form that is cheap to hold on to. It does not wait for a device."""
    if not hasattr(value, "requires_grad"):
        return value
    value = _local(value)
    return value.item() if value.is_cpu and value.numel() == 1 else value


def value_of(kept: Any) -> float | None:
    try:
        return _number("", kept)
    except (UsageError, RuntimeError):  # no scalar, or a JAX array that was donated since
        return None


def _wait_for(name: str, value: Any) -> Pending:
    return functools.partial(_number, name, value)


def _fetch(name: str, value: Any) -> Pending:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(value, torch.Tensor) and value.is_cuda and value.numel() == 1:
        copy = _local(value).to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(value.device).record_event()
        return lambda: _number(name, copy) if arrived.query() else None
    if jax and isinstance(value, jax.Array):
        return lambda: _number(name, value) if value.is_deleted() or value.is_ready() else None
    number = _number(name, value)
    return lambda: number


def _local(tensor: Any) -> Any:
    # Reducing a DTensor is a collective, and only one rank reads metrics.
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def _number(name: str, value: Any) -> float:
    shape = tuple(getattr(value, "shape", ()))
    if math.prod(shape) == 1 and not isinstance(value, str | bytes):
        value = _local(value) if hasattr(value, "detach") else value
        value = value.addressable_data(0) if hasattr(value, "addressable_data") else value
        try:
            return float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError):
            pass
    kind = f"of shape {list(shape)}" if shape else f"a {type(value).__name__}"
    raise UsageError(f"job.commit takes scalar metrics, and {name} is {kind}")
