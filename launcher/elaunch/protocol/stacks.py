"""Formats stacks as text. Equal stacks are shown once, with all the ranks that have them."""

import itertools
import re
from collections.abc import Collection, Iterable

from elaunch.protocol.diagnostics import Frame, FrameTag, ProcessStacks, RankInspection
from elaunch.protocol.text import count, format_ranks

_LIBRARY = re.compile(r"/(site|dist)-packages/")
_STANDARD = re.compile(r"/lib(64)?/python[\d.t]+/(?!(site|dist)-packages/)|^<|\.so\b")
_INSTALLED_AT = re.compile(r".*/lib(64)?/python[\d.t]+/((site|dist)-packages/)?")
_CHILD_START = "/multiprocessing/process.py"
_RANK, _CHILD, _OTHER_THREAD = range(3)  # the order in which their stacks are shown


def main_frames(inspection: RankInspection | None) -> tuple[Frame, ...]:
    threads = inspection.processes[0].threads if inspection and inspection.processes else ()
    return threads[0].frames if threads else ()


def child_stacks(inspection: RankInspection) -> list[tuple[Frame, ...]]:
    """Returns each child's main stack, without the frames that a forked one has from its parent."""
    mains = (process.threads[0].frames for process in inspection.processes[1:] if process.threads)
    return [
        tuple(itertools.takewhile(lambda f: not f.file.endswith(_CHILD_START), main)) or main
        for main in mains
    ]


def place_of(inspection: RankInspection | None) -> str:
    """Returns the innermost frame in the user's code, such as `load_batch (data.py:88)`."""
    return place_in(main_frames(inspection))


def is_users(frame: Frame) -> bool:
    installed = _STANDARD.search(frame.file) or _LIBRARY.search(frame.file)
    return frame.tag is FrameTag.NONE and not installed


def users_only(all_stacks: list[tuple[Frame, ...]]) -> list[tuple[Frame, ...]]:
    """Returns the stacks that are in the user's code."""
    return [frames for frames in all_stacks if any(map(is_users, frames))]


def place_in(frames: tuple[Frame, ...]) -> str:
    outside = [frame for frame in frames if not _STANDARD.search(frame.file)]
    own = list(filter(is_users, frames))
    frame = next(iter(own or outside or frames), None)
    return f"{frame.function} ({frame.file.rpartition('/')[2]}:{frame.line})" if frame else ""


def frame_line(frame: Frame) -> str:
    line = f":{frame.line}" if frame.line else ""
    return f"  {frame.function} ({_INSTALLED_AT.sub('', frame.file)}{line})"


def grouped(inspections: Iterable[RankInspection], culprits: Collection[int] = ()) -> list[str]:
    """Returns a paragraph for each distinct stack, with main threads and culprits first."""
    groups: dict[tuple[int, str, tuple[Frame, ...]], list[int]] = {}
    for inspection in inspections:
        for place, process in enumerate(inspection.processes):
            label = _label(process, is_child=place > 0)
            order = _CHILD if place else _RANK
            if not process.threads:
                groups.setdefault((order, label, ()), []).append(inspection.rank)
            for number, thread in enumerate(process.threads):
                name = re.sub(r"\d+", "N", thread.name) or "with no name"
                full = f"{label}, thread {name}" if number else label
                key = (_OTHER_THREAD if number else order, full, thread.frames)
                groups.setdefault(key, []).append(inspection.rank)
    blamed = set(culprits)
    paragraphs = []
    for (_, label, frames), ranks in sorted(
        groups.items(), key=lambda group: (group[0][0], blamed.isdisjoint(group[1]), min(group[1]))
    ):
        several = f" ({count(len(ranks), 'stack')})" if len(ranks) > len(set(ranks)) else ""
        head = f"{format_ranks(set(ranks))}{label}{several}:"
        paragraphs.append(
            "\n".join([head, *(map(frame_line, frames) if frames else ["  no stack"])])
        )
    return paragraphs


def _label(process: ProcessStacks, is_child: bool) -> str:
    parts = [f"child {process.name}" if is_child else "", process.state, process.note]
    return "".join(f", {part}" for part in parts if part)
