"""Looking into a node's ranks. It can take seconds, so it runs beside the agent's loop."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from elaunch.agent import frame_tags, stacks
from elaunch.agent.worker_handle import WorkerHandle
from elaunch.protocol.diagnostics import ProcessStacks, RankInspection, ThreadStack
from elaunch.protocol.events import ProbeAnswer
from elaunch.protocol.text import encodable
from elaunch.system import processes

_ANSWER_WAIT, _PATIENCE, _NATIVE_PATIENCE = 2.0, 30.0, 240.0
_PARALLEL = 8
_MOST_CHILDREN, _MOST_THREADS, _MOST_FRAMES, _LAST_LINES = 32, 64, 100, 10
_STATES: dict[str, Literal["stopped", "in disk wait"]] = {"T": "stopped", "D": "in disk wait"}
_DISK_WAIT_LOOKS, _DISK_WAIT_POLL = 5, 0.04  # a moment's disk wait means nothing


@dataclass(frozen=True)
class _Subject:
    """What the loop hands over. The worker itself may be closed at any time."""

    known: RankInspection
    pid: int
    page_file: int
    compiling: bool
    question: int | None  # None if no probe is there to answer
    answers: queue.SimpleQueue[ProbeAnswer]


def begin(
    live: dict[int, WorkerHandle], native: bool, done: Callable[[list[RankInspection]], None]
) -> None:
    subjects = []
    for rank, worker in live.items():
        if worker.pid:
            counts = worker.page.counts()
            known = RankInspection(
                rank,
                collectives=counts.collectives,
                optimizer_steps=counts.optimizer_steps,
                last_lines=tuple(worker.log.last_lines()[-_LAST_LINES:]),
            )
            question = worker.page.add_question() if counts.polls else None
            page_file = os.dup(worker.page_file)
            compiling = worker.page.status().compiling
            subjects.append(
                _Subject(known, worker.pid, page_file, compiling, question, worker.answers)
            )
    deadline = time.monotonic() + _ANSWER_WAIT

    def inspect_all() -> None:
        pool = ThreadPoolExecutor(_PARALLEL)
        looks = {pool.submit(_inspect, each, native, deadline): each.known for each in subjects}
        pool.shutdown(wait=False)
        # A process in a dead disk can hold up whoever reads its memory, and a kill waits for this.
        wait(looks, _NATIVE_PATIENCE if native else _PATIENCE)
        done([look.result() if look.done() else known for look, known in looks.items()])

    threading.Thread(target=inspect_all, name="inspection", daemon=True).start()


def _inspect(subject: _Subject, native: bool, deadline: float) -> RankInspection:
    try:
        answer = _answer(subject, deadline)
        family = [_process(subject.pid, subject, native)]
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(subject.pid).children(recursive=True)[:_MOST_CHILDREN]
            family += [_process(child.pid, subject, native) for child in children]
    except Exception as error:  # the supervisor waits for a finding, however poor
        answer, family = None, [ProcessStacks(subject.pid, "", "", (), encodable(repr(error)))]
    finally:
        os.close(subject.page_file)
    return msgspec.structs.replace(
        subject.known,
        processes=tuple(family),
        unresponsive=subject.question is not None and answer is None,
        waits_in=answer.waits_in if answer else None,
        last=answer.last if answer else None,
    )


def _answer(subject: _Subject, deadline: float) -> ProbeAnswer | None:
    if subject.question is None or processes.state_of(subject.pid) == "T":
        return None
    with contextlib.suppress(queue.Empty):
        while True:
            answer = subject.answers.get(timeout=max(0, deadline - time.monotonic()))
            if answer.question >= subject.question:
                return answer
    return None


def _process(pid: int, subject: _Subject, native: bool) -> ProcessStacks:
    state = _state(pid)
    wchan = _proc(pid, "wchan") if state == "in disk wait" else ""
    note = "" if wchan in ("", "0") else f"the kernel has it in {wchan}"
    try:
        # Pausing a stopped process would wake it, and pausing one in disk wait would never end.
        threads = stacks.from_py_spy(pid, native and not state)
    except stacks.StacksUnavailable as refusal:
        threads = ()
        # Those would answer much later, and torch's compiler has frames that are unsafe to read.
        if not state and not subject.compiling:
            with contextlib.suppress(stacks.StacksUnavailable):
                threads = stacks.from_faulthandler(pid, subject.page_file)
        note = note or ("" if threads else str(refusal))
    kept = (
        ThreadStack(thread.name, frame_tags.tagged(thread.frames)[:_MOST_FRAMES])
        for thread in threads[:_MOST_THREADS]
    )
    return ProcessStacks(pid, _proc(pid, "comm"), state, tuple(t for t in kept if t.frames), note)


def _state(pid: int) -> Literal["", "stopped", "in disk wait"]:
    for _ in range(_DISK_WAIT_LOOKS):
        if (letter := processes.state_of(pid)) != "D":
            break
        time.sleep(_DISK_WAIT_POLL)
    return _STATES.get(letter, "")


def _proc(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace").strip()
    except OSError:
        return ""
