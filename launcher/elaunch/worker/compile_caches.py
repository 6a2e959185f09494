"""Making the frameworks' compile caches safe from a kill.

Both take a file that exists for one that is whole, and write some of theirs in place. So an entry
that a kill has torn would be met again by every later attempt. These are private APIs: where one is
missing, its cache is as the framework has it.
"""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any


def mend_jax(jax: Any) -> None:
    cache, compiler = (sys.modules.get(f"jax._src.{n}") for n in ("compilation_cache", "compiler"))
    if hasattr(cache, "get_executable_and_time"):
        _remove_torn_entries(cache)
    if hasattr(cache, "put_executable_and_time") and hasattr(compiler, "_cache_write"):
        _write_on_every_cpu_rank(jax, cache, compiler)


def _remove_torn_entries(cache: Any) -> None:
    """The compile that follows then writes the entry anew."""
    read = cache.get_executable_and_time

    @functools.wraps(read)
    def read_or_remove(key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read(key, *args, **kwargs)
        except Exception:
            with contextlib.suppress(OSError, AttributeError):
                (cache._cache._path / f"{key}-cache").unlink(missing_ok=True)
                return None, None
            raise

    cache.get_executable_and_time = read_or_remove


def _write_on_every_cpu_rank(jax: Any, cache: Any, compiler: Any) -> None:
    """JAX leaves that to the first, but on the CPU each process has entries of its own."""
    write = compiler._cache_write

    @functools.wraps(write)
    def write_on_any(*args: Any, **kwargs: Any) -> None:
        write(*args, **kwargs)
        with contextlib.suppress(Exception):
            key, seconds, name, backend, executable, callbacks = args
            worth_it = seconds >= jax.config.jax_persistent_cache_min_compile_time_secs
            if backend.platform == "cpu" and backend.process_index() and worth_it and not callbacks:
                cache.put_executable_and_time(key, name, executable, backend, int(seconds))

    compiler._cache_write = write_on_any


def mend_inductor(builders: Any) -> None:
    """A library or a precompiled header is built under another name, and then moved into place."""
    builder: Any = getattr(builders, "CppBuilder", None)
    if not (hasattr(builder, "build") and hasattr(builder, "get_target_file_path")):
        return
    build = builder.build

    @functools.wraps(build)
    def build_aside(self: Any) -> None:
        target, output = self.get_target_file_path(), getattr(self, "_output", "")
        if not os.path.isabs(target) or not output.endswith(target):
            build(self)
            return
        draft = f"{target}.draft"  # torch holds the entry's lock
        self._output = f"{output}.draft"
        try:
            build(self)
        finally:
            self._output = output
        Path(draft).replace(target)

    builder.build = build_aside
