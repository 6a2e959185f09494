"""Making JAX's compile cache safe from a kill, and useful to every rank.

JAX takes a file that exists for one that is whole, and writes it in place. So an entry that a kill
has torn would be met again by every later attempt.
"""

import contextlib
import functools
import sys
from typing import Any

from elaunch.frameworks.jax import private_apis as apis
from elaunch.frameworks.private_apis import attach


def mend(jax: Any) -> None:
    cache, compiler = (sys.modules.get(f"jax._src.{n}") for n in ("compilation_cache", "compiler"))
    attach(apis.CACHE_READS, lambda: _remove_torn_entries(cache))
    attach(apis.CACHE_WRITES, lambda: _write_on_every_cpu_rank(jax, cache, compiler))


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
