"""Copying the journal to checkpoint.url, and back from there for a head that replaces another."""

import os
import tempfile
import threading
import time
from pathlib import Path

import msgspec

from elaunch import journal, run_folder
from elaunch.checkpoint.errors import CheckpointError
from elaunch.checkpoint.storage import Folder
from elaunch.entries import Launched
from elaunch.report import mirror, status
from elaunch.report.mirror import PIECE_BYTES, Mirror, Pulse

_LEAST_INTERVAL = 1.0  # some stores take one write a second to an object


def is_wanted(run_dir: Path, url: str) -> bool:
    """Checkpoints in the run folder have the journal itself beside them."""
    return os.path.abspath(run_dir) not in (url, url.removesuffix(f"/{run_folder.CHECKPOINTS}"))


def unfinished_launch(root: Folder) -> Launched | None:
    """The newest that is mirrored there, unless it finished its run."""
    copy = Mirror(root)
    launch = copy.launch(copy.generations[-1]) if copy.generations else None
    if launch is None:
        return None
    with tempfile.TemporaryDirectory(prefix="elaunch-mirror-") as folder:
        copy.fetch(launch.generation, Path(folder), 1, history=False)
        return None if status.read(Path(folder)).state == "finished" else launch


def adopt(run_dir: Path, root: Folder, url: str, run_id: str) -> None:
    """Add the launches of this run that other heads have led since this folder's last."""
    known = _generations(run_dir, url).values()
    copy, segment = Mirror(root), max(journal.segments(run_dir), default=0)
    for generation in copy.generations:
        if generation <= max(known, default=0):
            continue
        if (launch := copy.launch(generation)) and launch.run_id == run_id:
            segment += 1
            copy.fetch(generation, run_dir, segment, history=True)


class Mirroring:
    """A thread that keeps the copy up to date. A store that fails only makes it late."""

    def __init__(self, run_dir: Path, root: Folder, url: str) -> None:
        self._run_dir, self._root, self._url = run_dir, root, url
        self._news, self._closing = threading.Event(), threading.Event()
        self._copy: Mirror | None = None
        self._behind: dict[int, int] = {}  # generations, by segment
        self._whole = False
        self._thread = threading.Thread(target=self._run, name="mirror", daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        self._news.set()

    def close(self, timeout: float) -> bool:
        """Whether the copy is complete."""
        self._closing.set()
        self._news.set()
        self._thread.join(timeout)
        return self._whole

    def _run(self) -> None:
        last = False
        while not last:
            self._news.clear()
            last = self._closing.is_set()
            try:
                self._catch_up()
                self._whole = last
            except (CheckpointError, OSError):
                pass  # the checkpoints' own warnings tell of the store
            if not self._closing.wait(_LEAST_INTERVAL):
                self._news.wait(mirror.PULSE_INTERVAL - _LEAST_INTERVAL)

    def _catch_up(self) -> None:
        if self._copy is None:
            # A launcher that was killed has left its last lines for us to copy.
            self._behind = _generations(self._run_dir, self._url)
            self._copy = Mirror(self._root)
        ours = max(self._behind, default=0)
        for segment, generation in list(self._behind.items()):
            grew = self._send(self._copy, segment, generation, "events")
            self._send(self._copy, segment, generation, "history")
            if grew or segment == ours:
                progress = journal.last_progress(self._run_dir, segment)
                pulse = msgspec.json.encode(Pulse(time.time() if segment == ours else 0, progress))
                self._copy.folder.replace(mirror.pulse_name(generation), pulse)
            if segment != ours:
                del self._behind[segment]

    def _send(self, copy: Mirror, segment: int, generation: int, part: journal.Part) -> bool:
        path, grew = journal.path_of(self._run_dir, segment, part), False
        size = path.stat().st_size if path.exists() else 0
        for index, offset in enumerate(range(0, size, PIECE_BYTES)):
            name = mirror.piece_name(generation, part, index)
            length = min(PIECE_BYTES, size - offset)
            if length > (copy.sizes.get(name) or 0):
                with path.open("rb") as file:
                    copy.folder.replace(name, os.pread(file.fileno(), length, offset))
                copy.sizes[name], grew = length, True
        return grew


def _generations(run_dir: Path, url: str) -> dict[int, int]:
    """Of the launches that stored at this URL, by segment."""
    launches = {each: mirror.launch_of(run_dir, each) for each in journal.segments(run_dir)}
    return {each: it.generation for each, it in launches.items() if it and it.checkpoint_url == url}
