"""The installed modules that a program imports before it does anything else."""

import ast
import importlib.machinery
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Generator
from pathlib import Path
from typing import TypeAlias

import elaunch

_INSTALLED = re.compile(r"/(site|dist)-packages/")
_ELAUNCH = f"{Path(elaunch.__file__).parent}/"
_STANDARD = f"{sysconfig.get_path('stdlib')}/"


def file_of(name: str) -> str | None:
    """A namespace package's is its folder. None if it has none, or does not exist."""
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(part, list(folders)) if folders else None
    if spec is None:
        return None
    return (
        spec.origin
        if spec.has_location
        else next(iter(spec.submodule_search_locations or ()), None)
    )


def is_standard(name: str) -> bool:
    file = file_of(top := name.partition(".")[0])
    return top in sys.stdlib_module_names and not (file and is_own(file))


def is_own(file: str) -> bool:
    """The user's code, which may be edited between attempts. A recipe counts as theirs."""
    if file.startswith(_ELAUNCH):
        return file.startswith(f"{_ELAUNCH}recipes/")
    return not (_INSTALLED.search(file) or file.startswith(_STANDARD))


# It yields names, and returns whether all of the code was only imports and plain definitions.
_Walk: TypeAlias = Generator[str, None, bool]


class LeadingImports:
    def __init__(self) -> None:
        self.files: set[str] = set()  # the user's, that were read

    def imports(self, target: list[str]) -> list[str]:
        """`target` is a script and its arguments, or `-m` and a module."""
        if target[0] != "-m":
            return list(self._of_file(target[0], ""))
        return [name for name in self._of_module(target[1]) if name != target[1]]

    def _of_module(self, name: str) -> _Walk:
        if is_standard(name):
            return True
        parts = name.split(".")
        for length in range(1, len(parts) + 1):
            prefix = ".".join(parts[:length])
            file = file_of(prefix)
            if file is None:
                return length > 1  # an attribute, or else an import that will fail
            if not is_own(file):
                yield prefix
            elif not Path(file).is_dir():
                package = prefix if file.endswith("__init__.py") else prefix.rpartition(".")[0]
                if not (yield from self._of_file(file, package)):
                    return False
        return True

    def _of_file(self, file: str, package: str) -> _Walk:
        if file in self.files:
            return True
        self.files.add(file)
        try:
            statements = ast.parse(Path(file).read_bytes()).body
            for statement in statements:
                if not isinstance(statement, ast.Import | ast.ImportFrom):
                    if not _is_inert(statement):
                        return False
                    continue
                for name in _names(statement, package):
                    if not (yield from self._of_module(name)):
                        return False
        except (OSError, SyntaxError, ValueError, ImportError, RecursionError):
            return False  # the rank will say what is wrong
        return True


def _names(statement: ast.Import | ast.ImportFrom, package: str) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    base = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
    # Whether `from a import b` loads the module a.b is for a to say, unless a is the user's.
    own = is_own(file_of(base) or "")
    return [base, *(f"{base}.{alias.name}" for alias in statement.names if own)]


def _is_inert(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        calls = any(isinstance(node, ast.Call) for node in ast.walk(statement.args))
        return not (statement.decorator_list or calls)
    if isinstance(statement, ast.Assign):
        to_names = all(isinstance(target, ast.Name) for target in statement.targets)
        return to_names and not any(
            isinstance(node, ast.Call) for node in ast.walk(statement.value)
        )
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
