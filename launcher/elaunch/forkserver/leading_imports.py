"""Finds the installed modules that a script imports before it does anything else."""

import ast
import importlib.machinery
import importlib.util
import sys
from collections.abc import Generator
from pathlib import Path
from typing import TypeAlias

from elaunch.protocol.plan import FUNCTION_TARGET
from elaunch.system.user_code import is_user_code


def file_of(name: str) -> str | None:
    """The module's file, or a namespace package's folder, without importing it. None if missing."""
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
    return top in sys.stdlib_module_names and not (file and is_user_code(file))


# A walk yields module names, and returns whether the code had only imports and plain definitions.
_Walk: TypeAlias = Generator[str, None, bool]


class LeadingImports:
    def __init__(self) -> None:
        self.files: set[str] = set()  # the user's files that were read

    def imports(self, target: list[str]) -> list[str]:
        """`target` is a script and its arguments, or `-m` and a module."""
        if target[0] != "-m":
            return list(self._of_file(target[0], ""))
        if target[:2] == FUNCTION_TARGET:  # Its arguments are what loading the function imports.
            return [name for module in target[2:] for name in self._of_module(module)]
        return [name for name in self._of_module(target[1]) if name != target[1]]

    def _of_module(self, name: str) -> _Walk:
        if is_standard(name):
            return True
        parts = name.split(".")
        for length in range(1, len(parts) + 1):
            prefix = ".".join(parts[:length])
            file = file_of(prefix)
            if file is None:
                return length > 1  # the name is an attribute, or the import will fail
            if not is_user_code(file):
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
            return False  # the rank will report the error
        return True


def _names(statement: ast.Import | ast.ImportFrom, package: str) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    base = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
    # Package `a` decides whether `from a import b` loads a module `a.b`. Only the user's packages
    # are followed that far.
    is_users = is_user_code(file_of(base) or "")
    return [base, *(f"{base}.{alias.name}" for alias in statement.names if is_users)]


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
