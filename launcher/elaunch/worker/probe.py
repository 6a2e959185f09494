"""The probe: what a rank does, unasked, so that an unchanged script can be watched.

Each framework's sensor is in `frameworks/`.
"""

import _thread
import contextlib
import faulthandler
import functools
import os
import random
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import elaunch
from elaunch import frameworks
from elaunch.frameworks import private_apis
from elaunch.frameworks.imports import after_imports
from elaunch.frameworks.interface import Sensor, fingerprint
from elaunch.protocol.events import ProbeAnswer, RankFacts, Stage
from elaunch.protocol.text import encodable
from elaunch.system import processes
from elaunch.system.redaction import redact
from elaunch.system.status_page import STACKS_SIGNAL
from elaunch.worker.link import AgentLink

_SHARED = re.compile(
    r"(NCCL|TORCH_NCCL|TORCH_DISTRIBUTED|PYTORCH|XLA|JAX|CUBLAS|NVIDIA_TF32)_\w+|LIBTPU_INIT_ARGS"
)
# These rightly differ from rank to rank, or are nobody's business.
_PRIVATE = re.compile(
    r"DEVICE|PROCESS|RANK|HOST|IFNAME|HCA|ADDR|PORT|FILE|DIR|PATH|DEBUG|TOKEN|SECRET|KEY|PASS"
)


def process_facts() -> dict[str, str]:
    facts = {"Python": sys.version.split()[0], "elaunch": elaunch.__version__}
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    if script.is_file():
        facts["the script"] = fingerprint(script.read_bytes())
    for name, value in dict(os.environ).items():
        if _SHARED.fullmatch(name) and not _PRIVATE.search(name):
            facts[encodable(name)] = redact(encodable(value))[:2000]
    return facts


_INTERVAL = 0.1
_LAST_LOOK_WAIT = 2.0
_TRIES = 3  # the script runs meanwhile, and may free what a sensor is reading

_T = TypeVar("_T")


class ProbeThread:
    def __init__(self, link: AgentLink) -> None:
        self._link, self._pid = link, os.getpid()
        self._sensors: list[tuple[str, Sensor]] = []  # with the name of its framework
        self._failed: set[str] = set()
        self._looking = threading.Lock()
        self._answered = 0
        self._told_versions = self._told_settings = os.environ.get("WORLD_SIZE") == "1"

    def add(self, framework: str, sensor: Sensor) -> None:
        self._sensors.append((framework, sensor))
        if len(self._sensors) == 1 and os.getpid() == self._pid:
            # Not a `threading` one: a script that joins all of its threads must not meet it.
            _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        """A thread that is inside a framework as Python shuts down would abort the process."""
        if os.getpid() == self._pid and self._looking.acquire(timeout=_LAST_LOOK_WAIT):
            self._look()

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # Uneven, so that the looks do not fall in step with the training loop.
        jitter = random.Random(self._pid)
        while True:
            time.sleep(_INTERVAL * jitter.uniform(0.5, 1.5))
            with self._looking:
                self._look()

    def _look(self) -> None:
        page, waiting = self._link.page, False
        for framework, sensor in self._sensors:
            waiting |= bool(self._ask(framework, sensor.poll))
        page.count_poll(waiting)
        if not self._told_settings:
            with contextlib.suppress(Exception):
                self._describe()
        if page.questions > self._answered:
            self._answered = page.questions
            with contextlib.suppress(Exception):
                self._answer()

    def _describe(self) -> None:
        position, facts = self._link.page.status(), {}
        if position.stage >= Stage.JOINED and not self._told_versions:
            self._told_versions, facts = True, process_facts()
            for framework, sensor in self._sensors:
                facts |= self._ask(framework, sensor.versions, blinds=False) or {}
        # Only now, since a script may change these after it has joined.
        elif position.stepping and self._told_versions:
            self._told_settings = True
            for framework, sensor in self._sensors:
                facts |= self._ask(framework, sensor.settings, blinds=False) or {}
        if facts:
            self._link.send(RankFacts(facts))

    def _answer(self) -> None:
        waits_in = last = None
        for framework, sensor in self._sensors:
            unfinished, newest = self._ask(framework, sensor.collectives) or (None, None)
            waits_in, last = waits_in or unfinished, last or newest
        self._link.send(ProbeAnswer(self._answered, waits_in, last))

    def _ask(self, framework: str, read: Callable[[], _T], blinds: bool = True) -> _T | None:
        """None if the sensor fails, which the launch is told once."""
        for _ in range(_TRIES):
            try:
                return read()
            except Exception as error:
                problem = error
        if blinds:
            self._link.page.set_blind()
        loss = "a hang may name no culprit" if blinds else "the ranks' settings are not compared"
        if framework + loss not in self._failed:
            self._failed.add(framework + loss)
            name = f"what elaunch reads from it ({type(problem).__name__}: {problem})"
            with contextlib.suppress(Exception):  # the agent may be gone
                private_apis.failed(private_apis.PrivateApi(name, framework, (), loss), problem)
        return None


def install(link: AgentLink) -> ProbeThread:
    """The lookout starts with the first framework that the script imports."""
    probe_thread, rank_context = ProbeThread(link), link.rank_context
    if rank_context is None:
        return probe_thread
    if rank_context.page >= 0:  # a Python inside a program gets its page only once it trains
        faulthandler.register(STACKS_SIGNAL, rank_context.page, all_threads=True)
    processes.allow_tracing_from(rank_context.run.launcher_pid)
    private_apis.warn_through(link.warn_once)
    hooks = []
    for framework in frameworks.every():
        add_sensor = functools.partial(probe_thread.add, framework.name)
        hooks += framework.hooks(link, rank_context.run.timeouts, add_sensor)
        hooks += private_apis.checks(framework.private_apis)
    after_imports(hooks)
    return probe_thread
