"""Patches JAX's compile cache so that it survives a kill or a stall, and serves every rank.

JAX writes an entry in place, and assumes that any existing file is complete. So every later attempt
would read an entry that a kill has truncated.
"""

import contextlib
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from elaunch.frameworks.jax import private_apis as apis
from elaunch.frameworks.private_apis import attach, failed
from elaunch.system.blocking import RepeatedCall, in_thread

_FOLDER_WAIT = 2.0


def patch(jax: Any) -> None:
    cache, compiler = (sys.modules.get(f"jax._src.{n}") for n in ("compilation_cache", "compiler"))
    attach(apis.CACHE_READS, lambda: _remove_truncated_entries(cache))
    attach(apis.CACHE_WRITES, lambda: _write_on_every_cpu_rank(jax, cache, compiler))
    folder = RepeatedCall(lambda: _wait_for_file_system(jax.config.jax_compilation_cache_dir))
    attach(apis.CACHE_READS, lambda: _skip_reads_in_a_stall(jax, cache, folder))
    attach(apis.CACHE_WRITES, lambda: _skip_writes_in_a_stall(cache, folder))


def _wait_for_file_system(path: str | None) -> bool:
    """Block while the folder's file system is stalled. No client caches `statvfs`."""
    with contextlib.suppress(OSError):
        os.statvfs(path or "/")
    return True


def _unless_stalled(call: Callable[[], Any], folder: RepeatedCall[bool], default: Any) -> Any:
    """Wait for `call` for as long as the folder answers. A stall may begin in the middle of it."""
    running = None
    while folder.within(_FOLDER_WAIT, False):
        running = running or in_thread(call)
        if wait([running], _FOLDER_WAIT).done:
            return running.result()
    return default


def _skip_reads_in_a_stall(jax: Any, cache: Any, folder: RepeatedCall[bool]) -> None:
    read = cache.get_executable_and_time

    @functools.wraps(read)
    def read_or_miss(*args: Any, **kwargs: Any) -> Any:
        # GPU ranks autotune together, so a rank that compiled alone would wait forever.
        if jax.default_backend() == "gpu" and jax.process_count() > 1:
            return read(*args, **kwargs)
        return _unless_stalled(lambda: read(*args, **kwargs), folder, (None, None))

    cache.get_executable_and_time = read_or_miss


def _skip_writes_in_a_stall(cache: Any, folder: RepeatedCall[bool]) -> None:
    write = cache.put_executable_and_time

    @functools.wraps(write)
    def write_or_skip(*args: Any, **kwargs: Any) -> None:
        _unless_stalled(lambda: write(*args, **kwargs), folder, None)

    cache.put_executable_and_time = write_or_skip


def _remove_truncated_entries(cache: Any) -> None:
    """Remove an entry that cannot be read. The compile that follows writes it again."""
    read = cache.get_executable_and_time

    @functools.wraps(read)
    def read_or_remove(key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read(key, *args, **kwargs)
        except Exception:
            try:
                (cache._cache._path / f"{key}-cache").unlink(missing_ok=True)
                return None, None
            except AttributeError as error:
                failed(apis.CACHE_READS, error)
            except OSError:
                pass  # JAX itself warns about an entry that it cannot read.
            raise

    cache.get_executable_and_time = read_or_remove


def _write_on_every_cpu_rank(jax: Any, cache: Any, compiler: Any) -> None:
    """JAX writes only on the first process, but on the CPU each process has its own entries."""
    write = compiler._cache_write
    signature = inspect.signature(write)

    def put(
        cache_key: str,
        compile_time_secs: float,
        module_name: str,
        backend: Any,
        executable: Any,
        host_callbacks: Any = (),  # Up to JAX 0.10, which cannot cache a program with callbacks.
    ) -> None:
        worth_it = compile_time_secs >= jax.config.jax_persistent_cache_min_compile_time_secs
        if (
            backend.platform == "cpu"
            and backend.process_index()
            and worth_it
            and not host_callbacks
        ):
            seconds = int(compile_time_secs)
            cache.put_executable_and_time(cache_key, module_name, executable, backend, seconds)

    # This raises if JAX's arguments have changed.
    inspect.signature(put).bind(**signature.parameters)

    @functools.wraps(write)
    def write_on_any(*args: Any, **kwargs: Any) -> None:
        write(*args, **kwargs)
        try:
            put(**signature.bind(*args, **kwargs).arguments)
        except (TypeError, AttributeError) as error:
            failed(apis.CACHE_WRITES, error)
        except Exception as error:  # For example a full disk. JAX also only warns about that.
            warnings.warn(f"a compiled program was not cached: {error}", stacklevel=1)

    compiler._cache_write = write_on_any
