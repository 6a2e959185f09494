"""Watches the files that a standby's set-up uses, through Python's audit events.

It stops the set-up before it truncates, replaces or deletes a file that it did not make itself. It
also notes the files that the set-up reads, since a change of one makes the standby stale.
"""

import contextlib
import functools
import glob
import operator
import os
import re
import stat
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NoReturn

from elaunch.frameworks.imports import after_imports, replace_everywhere
from elaunch.system.user_code import FileStamp, installed_folders, is_user_code, stamp_of

_MOST_DATA_FILES = 10_000
# Processes are meant to share these files: locks, and the caches of Python and of compilers.
_SHARED = re.compile(r"^/(proc|sys)/|[._/]lock(file)?$|/(__pycache__|torchinductor_[^/]*)/")
_CACHE_VARIABLES = (
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCH_HOME"),
    *("JAX_COMPILATION_CACHE_DIR", "HF_HOME", "HF_DATASETS_CACHE", "XDG_CACHE_HOME"),
)
# These write in native code, which raises no event: the module, the function and its parameter.
_NATIVE_WRITERS = (
    ("torch.serialization", "save", "f"),
    ("safetensors", "serialize_file", "filename"),
)
_COMMAND = re.compile(r"(?:^|[;&|(\n])\s*(?:\S*/)?(rm|mv|cp|truncate|tee(?! +--?a))\s([^;&|)\n]*)")
_OTHER_FIXES = {"truncate": ", or append", "overwrite": ", or open the file only for reading"}
_REDIRECTION = re.compile(r"(?<!>)>(?![>&])\s*([^\s;&|)]+)")


class SetUpFiles:
    def __init__(
        self, is_standby: Callable[[], bool], refuse: Callable[[str], NoReturn], made: str
    ) -> None:
        """`is_standby` must also be right in a fork of the rank, which inherits the hook.

        In the file `made`, the node's ranks list the files and folders that they have made.
        """
        self._is_standby, self._refuse, self._made = is_standby, refuse, made
        self._project = {os.getcwd(), os.path.abspath(sys.path[0])}
        self._stamps: dict[str, FileStamp] = {it: stamp_of(it) for it in installed_folders()}
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "exec": lambda code: self._note_code(getattr(code, "co_filename", "")),
            "find_spec": self._on_import,
            "os.mkdir": lambda path, _, folder: self._note_if_new(_resolve(path, folder)),
            "os.truncate": self._on_truncate,
            "os.remove": lambda *place: self._protect("delete", _resolve(*place)),
            "shutil.rmtree": lambda *place: self._protect("delete", _resolve(*place)),
            "os.rename": self._on_rename,
            "os.system": self._on_command,
            "subprocess.Popen": self._on_process,
        }
        self._own: set[str] = set()
        self._made_size = 0  # the bytes of `made` that have been read into `_own`
        self._temporary = re.compile(rf"{re.escape(tempfile.gettempdir())}/tmp\w{{8}}")
        self._hook = functools.partial(self._on_event)
        sys.addaudithook(self._hook)
        sys.meta_path.insert(0, self)
        after_imports([(it[0], functools.partial(self._wrap, *it[1:])) for it in _NATIVE_WRITERS])

    def changed_file(self) -> str | None:
        return next((it for it, stamp in list(self._stamps.items()) if stamp_of(it) != stamp), None)

    def find_spec(self, name: str, path: Iterable[str] | None, target: Any = None) -> None:
        """As a finder that finds nothing, this sees every import. The audit event misses some."""
        self._on_event("find_spec", (name, sys.path if path is None else path))

    def stop(self) -> None:
        """An audit hook cannot be removed, so it becomes a call that runs no Python code."""
        hook: Any = self._hook
        hook.__setstate__((operator.is_, (), None, None))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (handler := self._handlers.get(event)) and self._is_standby():
            # The call itself will report a bad argument, or a working directory that is gone.
            with contextlib.suppress(TypeError, ValueError, OSError):
                handler(*arguments)

    def _wrap(self, name: str, parameter: str, module: ModuleType) -> None:
        if (original := getattr(module, name, None)) is None:
            return

        @functools.wraps(original)
        def write(*args: Any, **kwargs: Any) -> Any:
            path = args[1] if len(args) > 1 else kwargs.get(parameter)
            self._on_event("open", (path, "wb", os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
            return original(*args, **kwargs)

        replace_everywhere(original, write)

    def _on_open(self, path: Any, _: Any, flags: int) -> None:
        if isinstance(path, int) or (file := _resolve(path)) == self._made or os.path.isdir(file):
            return
        overwrites = flags & os.O_RDWR and not flags & (os.O_APPEND | os.O_CREAT)
        if flags & os.O_TRUNC or overwrites:
            self._protect("overwrite" if overwrites else "truncate", os.path.realpath(file))
        if flags & (os.O_CREAT | os.O_WRONLY):
            self._note_if_new(file)
        elif len(self._stamps) < _MOST_DATA_FILES:
            self._note_read(file)

    def _on_import(self, name: str, folders: Iterable[str]) -> None:
        """Note where a module could be, since a new file there would change what is imported."""
        for folder in folders:
            stem = os.path.abspath(os.path.join(folder, name.rpartition(".")[2]))
            self._note_read(f"{stem}.py")
            self._note_read(f"{stem}/__init__.py")

    def _on_truncate(self, path: Any, _: int) -> None:
        if os.stat(path).st_size:  # New shared memory gets its size in this way.
            self._protect("truncate", _resolve(path))

    def _on_rename(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        self._protect("move", _resolve(source, source_folder))
        self._protect("replace", file := _resolve(target, target_folder))
        self._note_if_new(file)

    def _on_process(self, _: Any, words: Any, folder: Any, *__: Any) -> None:
        words = [os.fsdecode(word) for word in words]
        is_shell = words[1:2] == ["-c"] and words[0].endswith("sh")
        self._on_command(words[2] if is_shell else " ".join(words), folder, is_shell)

    def _on_command(self, command: Any, folder: Any = None, is_shell: bool = True) -> None:
        """Only plain uses of the usual commands are recognized."""
        text = os.fsdecode(command)
        targets = _REDIRECTION.findall(text) if is_shell else []
        for name, rest in _COMMAND.findall(text):
            targets += rest.split()[-1:] if name == "cp" else rest.split()
        for target in targets:
            pattern = os.path.expanduser(os.path.expandvars(target.strip("'\"")))
            for path in glob.glob(os.path.join(os.fsdecode(folder or ""), pattern)):
                self._protect("run a command that changes", _resolve(path))

    def _protect(self, verb: str, file: str) -> None:
        if not os.path.lexists(file) or self._is_exempt(file):
            return
        mode = os.lstat(file).st_mode
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
            self._refuse(
                f"its set-up was about to {verb} {file}, at {_users_line()}, which the running job "
                f"may be using. Move that line to after the restore{_OTHER_FIXES.get(verb, '')}"
            )

    def _note_if_new(self, file: str) -> None:
        if not os.path.lexists(file) and not self._is_exempt(file):
            self._stamps.pop(file, None)
            with open(self._made, "ab", buffering=0) as made:
                made.write(os.fsencode(f"{file}\0{os.path.realpath(file)}\0"))

    def _note_code(self, file: str) -> None:
        if file.endswith(".py"):
            self._note_read(os.path.abspath(file))

    def _note_read(self, file: str) -> None:
        is_known = file in self._stamps or file.startswith("/dev/")
        if not is_known and is_user_code(file) and not self._is_exempt(file):
            self._stamps[file] = stamp_of(file)

    def _is_exempt(self, file: str) -> bool:
        """Whether the file is shared on purpose, is in a cache, or is the standby's own."""
        if _SHARED.search(file):
            return True
        self._read_made()
        named = ["~/.cache", "~/.triton", *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
        caches = {os.path.abspath(os.path.expanduser(each)) for each in named}
        while file != "/":
            is_cache = file in caches or self._temporary.fullmatch(file)
            # A cache variable may name a whole scratch disk, which holds the project too.
            holds_project = any(f"{each}/".startswith(f"{file}/") for each in self._project)
            if file in self._own or (is_cache and not holds_project):
                return True
            file = os.path.dirname(file)
        return False

    def _read_made(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._made, "rb") as made:
            made.seek(self._made_size)
            whole, end, _ = made.read().rpartition(b"\0")
            self._made_size += len(whole + end)
            self._own.update(os.fsdecode(whole).split("\0"))


def _resolve(path: Any, folder: int | None = None) -> str:
    """`path` may be a descriptor, or relative to the descriptor `folder`."""
    if isinstance(path, int):
        return os.readlink(f"/proc/self/fd/{path}")
    base = os.getcwd() if folder is None or folder < 0 else _resolve(folder)
    return "/" + os.path.normpath(os.path.join(base, os.fsdecode(path))).lstrip("/")


def _users_line() -> str:
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    own = (it for it in places if not it[0].startswith("<") and is_user_code(it[0]))
    file, line = next(own, places[-1])
    return f"{os.path.basename(file)}:{line}"
