"""The template process. It makes the imports, and forks the ranks, ahead of time if it can.

An import cannot be undone. So after an unsafe one, or when the user's code has changed, the process
starts itself afresh. Usage: template STATE SCRIPT ARGS... or template STATE -m MODULE ARGS...
"""

import contextlib
import gc
import os
import select
import socket
import sys
import warnings
from pathlib import Path
from typing import NoReturn

import msgspec

from elaunch import frameworks
from elaunch.forkserver import import_recorder, leading_imports, preloading, reseeding
from elaunch.forkserver.leading_imports import LeadingImports
from elaunch.forkserver.preloading import HalfImported, Unsafe, preload
from elaunch.forkserver.spawning import Forked, Spawn, enter_rank
from elaunch.forkserver.template_client import TemplateState, start
from elaunch.frameworks import imports
from elaunch.protocol.text import encodable
from elaunch.system import processes
from elaunch.system.channel import Channel
from elaunch.system.memory import memfd_create
from elaunch.worker import boot

_QUIET = 0.5  # ranks that are still importing have more need of the processor
_MOST_SPARES = 16

_Stamp = tuple[int, int] | None  # a file's time and size; None if it is missing


class _Template:
    def __init__(self, state: TemplateState, target: list[str]) -> None:
        self._state, self._target = state, target
        self._server: Channel[Spawn] = Channel(socket.socket(fileno=state.channel), Spawn)
        self._stamps: dict[str, _Stamp] = {}  # of the files that the imports rest on
        self._sources = ""  # the text of the user's own
        self._settled: set[str] = set()
        self._halted = False
        self._sizes: list[int] = []
        self._studied: list[int] = []
        self._spares: list[tuple[int, Channel[None]]] = []  # forked ahead, with their pids
        # What an import prints belongs to the ranks, so it is kept for them.
        self._printed = {stream: memfd_create("elaunch-printed") for stream in (1, 2)}
        for stream, file in self._printed.items():
            os.dup2(file, stream)
        os.close(state.reader)

    def serve(self) -> None:
        """Returns only in a rank."""
        opening, here = LeadingImports(), import_recorder.ImportContext({}, list(sys.path))
        names = opening.imports(self._target)
        # Installing a package changes the time of the folder that it goes into.
        self._watch(
            *opening.files, *(path for path in sys.path if not leading_imports.is_own(f"{path}/"))
        )
        for name in names:
            self._preload(name, here)
        while True:
            gc.freeze()  # or each rank's first collection would copy all of these pages
            if not self._is_wanted(_QUIET):
                if self._ranks_are_quiet() and self._study() and self._keep_spares():
                    return
                continue
            if changed := [file for file, stamp in self._stamps.items() if _stamp(file) != stamp]:
                self._forget_records()
                self._state.unsafe, self._state.failing = None, []
                self._start_afresh(f"{changed[0]} has changed, so the imports are made afresh")
            if len(self._state.records) == self._state.ranks:
                # A new attempt. What the last was too short to teach, its ranks would each import.
                self._study(to_the_end=True)
            self._spares = [each for each in self._spares if not _is_closed(each[1])]
            if not self._spares and self._fork():
                return
            try:
                request = self._server.receive()
            except EOFError:
                os._exit(0)
            self._hand_over(request, self._server.take_descriptors(4))

    def _is_wanted(self, timeout: float) -> bool:
        return bool(select.select([self._server], [], [], timeout)[0])

    def _ranks_are_quiet(self) -> bool:
        before, self._sizes = self._sizes, self._record_sizes()
        return self._sizes == before

    def _record_sizes(self) -> list[int]:
        return [os.fstat(file).st_size for file in self._state.records]

    def _study(self, to_the_end: bool = False) -> bool:
        """Make the imports that the ranks have made. False if a request came in between."""
        if (sizes := self._record_sizes()) == self._studied:
            return True
        for name, context in import_recorder.agreed(self._state.records):
            if name in self._settled or name in sys.modules:
                continue
            path, sys.path = sys.path, context.absolute_path if context else sys.path
            file, sys.path = leading_imports.file_of(name), path
            if file and leading_imports.is_own(file):
                if os.path.isfile(file):  # a folder changes with any file in it
                    self._watch(file)
            elif (
                context
                and file
                and not leading_imports.is_standard(name)
                and name != self._main_module
            ):
                self._preload(name, context)
            elif file and not leading_imports.is_standard(name):
                continue  # the other ranks may yet come to it
            self._settled.add(name)
            if not to_the_end and self._is_wanted(0):
                return False
        self._studied = sizes
        return True

    @property
    def _main_module(self) -> str | None:
        return self._target[1] if self._target[0] == "-m" else None

    def _preload(self, name: str, context: import_recorder.ImportContext) -> None:
        state = self._state
        self._halted |= name == state.unsafe
        if self._halted or any(f"{name}.".startswith(f"{each}.") for each in state.failing):
            return
        self._drop_spares()  # they would lack it
        try:
            preload(name, context.trusting(self._sources, self._target))
        except HalfImported:
            state.failing.append(name)
            self._start_afresh()
        except Unsafe as reason:
            state.unsafe = name
            self._start_afresh(f"ranks import {name} and all after it themselves: it {reason}")

    def _watch(self, *files: str) -> None:
        for file in set(files) - self._stamps.keys():
            self._stamps[file] = _stamp(file)
            with contextlib.suppress(OSError):  # a folder
                self._sources += Path(file).read_text(errors="replace")

    def _start_afresh(self, why: str = "") -> NoReturn:
        if why:
            self._state.news.append(encodable(why))
        start(self._state, self._target, _ENVIRONMENT)

    def _forget_records(self) -> None:
        while self._state.records:
            os.close(self._state.records.pop())

    def _keep_spares(self) -> bool:
        """Returns True in a spare, once it has become a rank."""
        wanted = min(len(self._state.records), _MOST_SPARES)
        while len(self._spares) < wanted and not self._is_wanted(0):
            if self._fork():
                return True
        return False

    def _drop_spares(self) -> None:
        while self._spares:
            self._spares.pop()[1].close()

    def _fork(self) -> bool:
        """A spare is forked by way of a child that exits, so that the fork server adopts it."""
        imports.prepare_replacements()
        ours, theirs = socket.socketpair()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # JAX warns of any fork, though it has no thread yet
            if (middle := os.fork()) == 0 and (spare := os.fork()):
                theirs.send(spare.to_bytes(4))
                os._exit(0)
        if middle == 0:
            ours.close()
            self._become_rank(Channel(theirs, Spawn))
            return True
        theirs.close()
        os.waitpid(middle, 0)
        self._spares.append((int.from_bytes(ours.recv(4)), Channel(ours, None)))
        return False

    def _hand_over(self, request: Spawn, descriptors: list[int]) -> None:
        state, (pid, spare) = self._state, self._spares.pop(0)
        if state.attempt != request.rank_context.attempt:
            state.attempt = request.rank_context.attempt
            state.ranks = int(request.environment["LOCAL_WORLD_SIZE"])
            self._forget_records()
        state.records.append(memfd_create("elaunch-imports"))
        spare.send(request, [*descriptors, state.records[-1]])
        spare.close()
        for descriptor in descriptors:
            os.close(descriptor)
        self._server.send(Forked(pid, state.news))
        state.news = []

    def _become_rank(self, template: Channel[Spawn]) -> None:
        self._server.close()
        self._drop_spares()
        self._forget_records()
        try:
            request = template.receive()
        except EOFError:
            os._exit(0)
        *descriptors, record = template.take_descriptors(5)
        template.close()
        os.environ.update(enter_rank(request, descriptors))
        for stream, file in self._printed.items():
            os.write(stream, os.pread(file, os.fstat(file).st_size, 0))
            os.close(file)
        reseeding.reseed()
        preloading.mend()
        sys.meta_path.insert(0, import_recorder.ImportRecorder(record))


def _is_closed(spare: Channel[None]) -> bool:
    spare.available()
    if spare.closed:
        spare.close()
    return spare.closed


def _stamp(file: str) -> _Stamp:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def main() -> None:
    state, target = msgspec.json.decode(sys.argv[1], type=TemplateState), sys.argv[2:]
    processes.die_with_parent()
    imports.after_imports([hook for each in frameworks.every() for hook in each.build_hooks()])
    ending = boot.prepare(target)
    _Template(state, target).serve()
    boot.run(target, ending)


_ENVIRONMENT = dict(os.environ)  # before any import has changed it

if __name__ == "__main__":
    main()
