"""Sampling the metrics passed to `job.commit`. Only the loop's last step waits for a device."""

import collections
import math
import time
from collections.abc import Callable
from typing import Any

from elaunch import frameworks
from elaunch.protocol.errors import UsageError
from elaunch.protocol.events import MetricsReport
from elaunch.worker.link import AgentLink

_INTERVAL = 0.1
_POLL = 0.0002
_MOST_PENDING = 32  # JAX's Python may run many steps ahead of the device

# Returns None until the value has reached the host, unless its argument tells it to wait.
Pending = Callable[[bool], float | None]


class MetricSampler:
    """Sends the agent a commit's metrics about ten times a second, once they reach the host."""

    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._due = 0.0
        self._names: set[str] = set()
        self._sent_step = 0
        self._pending = collections.deque[tuple[int, int | None, dict[str, Pending]]]()

    def offer(self, step: int, total: int | None, metrics: dict[str, Any]) -> None:
        # Always sample a metric that comes only now and then, such as an evaluation's.
        rare = metrics.keys() != self._names
        self.send_ready()
        if step == total:
            self.finish(step, total, metrics)
        elif rare or (len(self._pending) < _MOST_PENDING and time.monotonic() >= self._due):
            self._names, self._due = set(metrics), time.monotonic() + _INTERVAL
            self._pending.append((step, total, {n: _fetch(n, it) for n, it in metrics.items()}))
            self.send_ready()

    def finish(self, step: int, total: int | None, metrics: dict[str, Any]) -> None:
        """Wait for the last step's metrics and send them, since they are the run's result."""
        if step == self._sent_step:
            return
        values = _arrived({name: _wait_for(name, it) for name, it in metrics.items()})
        self.send_ready()
        self._pending.clear()
        if step != self._sent_step:
            self._send(step, total, values or {})

    def send_ready(self) -> None:
        """Send the samples that have reached the host, each under its own step."""
        while self._pending and (values := _arrived(self._pending[0][2])) is not None:
            step, total, _ = self._pending.popleft()
            self._send(step, total, values)

    def _send(self, step: int, total: int | None, values: dict[str, float]) -> None:
        self._sent_step = step
        self._link.send(MetricsReport(step, total, values))


def _arrived(fetches: dict[str, Pending]) -> dict[str, float] | None:
    values = {}
    for name, fetch in fetches.items():
        try:
            value = fetch(False)
        except RuntimeError:
            continue  # a JAX array that has been donated
        if value is None:
            return None
        values[name] = value
    return values


def read(metrics: dict[str, Any]) -> dict[str, float]:
    """Return the metrics as floats, waiting for the device if necessary."""
    return {name: _number(name, value) for name, value in metrics.items()}


def keep(value: Any) -> Any:
    """Return a scalar in a form that is cheap to hold, without waiting for a device."""
    for framework in frameworks.imported():
        value = framework.keep_scalar(value)
    return value


def fetch_later(value: Any) -> Pending | None:
    """Start reading a scalar. Return None if it is not one, or if reading it would wait."""
    kept = keep(value)
    if isinstance(kept, float):
        return lambda _: float(kept)  # NumPy's float64 is a subclass, which cannot be encoded.
    if pending := _start_copy("", kept):
        return pending
    number = value_of(kept) if getattr(kept, "is_cpu", True) else None
    return None if number is None else lambda _: number


def value_of(kept: Any) -> float | None:
    try:
        return _number("", kept)
    except (UsageError, RuntimeError):  # not a scalar, or a JAX array that has been donated
        return None


def _wait_for(name: str, value: Any) -> Pending:
    return lambda _: _number(name, value)


def _fetch(name: str, value: Any) -> Pending:
    if pending := _start_copy(name, value):
        return pending
    number = _number(name, value)
    return lambda _: number


def _start_copy(name: str, value: Any) -> Pending | None:
    fetches = (framework.fetch_scalar(value) for framework in frameworks.imported())
    if (fetch := next(filter(None, fetches), None)) is None:
        return None
    copy, has_arrived = fetch

    def pending(wait: bool) -> float | None:
        while wait and not has_arrived():
            time.sleep(_POLL)
        return _number(name, copy) if has_arrived() else None

    return pending


def _number(name: str, value: Any) -> float:
    shape = tuple(getattr(value, "shape", ()))
    if math.prod(shape) == 1 and not isinstance(value, str | bytes):
        for framework in frameworks.imported():
            value = framework.local_scalar(value)
        try:
            return float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError):
            pass
    kind = f"of shape {list(shape)}" if shape else f"a {type(value).__name__}"
    raise UsageError(f"job.commit takes scalar metrics, and {name} is {kind}")
