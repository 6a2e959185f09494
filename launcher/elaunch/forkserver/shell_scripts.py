"""Recognising a shell script, and running one that has no executable bit or no `#!` line."""

import contextlib
import os
import re
import shutil

_SUFFIXES = (".sh", ".bash")
_SHELL = re.compile(r"[/\s](ba|da|z|k|a)?sh(\s|$)")
_LONGEST_FIRST_LINE = 256  # the kernel reads no more


def is_shell_script(path: str) -> bool:
    if path.endswith(".py") or not os.path.isfile(path):
        return False
    return path.endswith(_SUFFIXES) or bool(_SHELL.search(_interpreter_line(path)))


def has_windows_line_ends(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.readline(_LONGEST_FIRST_LINE).endswith(b"\r\n")
    return False


def with_interpreter(command: list[str]) -> list[str]:
    """Decided on the node, since a copy of the script may have lost its executable bit."""
    path = command[0] if "/" in command[0] else shutil.which(command[0])
    if not path or not is_shell_script(path):
        return command
    # As for the kernel, all that follows the interpreter is one argument.
    interpreter = _interpreter_line(path).split(maxsplit=1) or [shutil.which("bash") or "/bin/sh"]
    return [*interpreter, path, *command[1:]]


def _interpreter_line(path: str) -> str:
    try:
        with open(path, "rb") as file:
            line = os.fsdecode(file.readline(_LONGEST_FIRST_LINE))
    except OSError:
        return ""
    return line[2:].strip() if line.startswith("#!") else ""
