"""Observes JAX's jitted calls and compiles.

JAX's collectives are not visible one by one, so each call of a program that spans processes is
reported as one collective.
"""

import collections
import functools
import inspect
import operator
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from elaunch.frameworks import thread_states, unwinding
from elaunch.frameworks.interface import RankLink, fingerprint
from elaunch.frameworks.jax import private_apis as apis
from elaunch.frameworks.jax.programs import ProgramLog
from elaunch.frameworks.private_apis import attach, failed
from elaunch.frameworks.unusual_calls import UnusualCalls
from elaunch.protocol.diagnostics import Collective, ProgramCall
from elaunch.protocol.events import RankFacts
from elaunch.protocol.text import encodable

_COMPILE_EVENTS = "/jax/core/compile/"
_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_disable_jit",
)
_MAX_PROGRAMS = 200
_LARGEST_CONSTANT = 256  # In elements. A program's fingerprint leaves out larger constants.


class _SharedPostHook:
    """Shares JAX's only post-call hook with jax_debug_nans, which clears it when turned off.

    JAX's own functions turn that setting off briefly, which would remove our hook for the whole
    thread.
    """

    def __init__(self, slot: Any, ours: Callable[..., None]) -> None:
        self._slot, self._ours = slot, ours

    def __getattr__(self, name: str) -> Any:
        return getattr(self._slot, name)

    def set_global(self, theirs: Callable[..., None] | None) -> None:
        self._slot.set_global(_both(self._ours, theirs))

    def set_local(self, theirs: Callable[..., None] | None) -> None:
        self._slot.set_local(_both(self._ours, theirs))


def _share_hook_before_0_8(api: Any, ours: Callable[..., None]) -> None:
    """Before 0.8, the hook is a field of two native objects, and two settings overwrite it."""

    def then_ours(update: Callable[[Any], None], state: Callable[[], Any]) -> Callable[[Any], None]:
        def update_and_add(value: Any) -> None:
            update(value)
            # A thread that has no hook of its own uses the global one.
            if (theirs := state().post_hook) or state is api.jax_jit.global_state:
                state().post_hook = _both(ours, theirs)

        return update_and_add

    for setting in (api.config.debug_nans, api.config.debug_infs):
        setting._add_hooks(
            then_ours(api._update_debug_special_global, api.jax_jit.global_state),
            then_ours(api._update_debug_special_thread_local, api.jax_jit.thread_local_state),
        )


def _both(ours: Callable[..., None], theirs: Callable[..., None] | None) -> Callable[..., None]:
    def both(*call: Any) -> None:
        ours(*call)
        assert theirs
        theirs(*call)

    return both if theirs else ours


class JaxSensor:
    def __init__(self, jax: Any, link: RankLink) -> None:
        self._jax, self._link, self._page = jax, link, link.page
        self._stepping = False
        self._compiles = 0  # Compiles in progress, on any thread.
        self._counting = threading.Lock()
        self._calls = 0  # Calls of programs that span processes.
        # The latest such call: the program's name, and weak references to its first and last
        # results.
        self._latest: tuple[str, list[weakref.ref[Any]]] | None = None
        # On a CPU a call may block until it is done, and JAX has no hook before a call. So each
        # call site of such a program is recorded with the program's name, or with "" if the site
        # has also called other programs.
        self._sites: dict[tuple[int, int], str] = {}
        self._shared_sites: set[tuple[int, int]] = set()  # These have called several programs.
        self._first_call: Any = None  # The program that is in its first call, if any.
        self._programs: collections.Counter[str] = collections.Counter()
        self._log = ProgramLog(UnusualCalls(link))
        self._examined: weakref.WeakSet[Any] = weakref.WeakSet()  # the programs in `_log`
        attach(apis.CALLS, self._watch_calls)
        attach(apis.FIRST_CALLS, self._watch_first_calls)
        attach(apis.COMPILES, self._watch_compiles)
        attach(apis.PROGRAMS, self._watch_programs)

    def poll(self) -> bool:
        return bool(self._calling()) or self._unfinished()

    def collectives(self) -> tuple[Collective | None, Collective | None]:
        last = _collective(self._latest[0], self._calls) if self._latest else None
        if name := self._calling():
            top = _main_frame()
            guessed = top is not None and (id(top.f_code), top.f_lasti) in self._shared_sites
            return _collective(name, self._calls + 1, self._log.recent(name, top, guessed)), last
        if self._latest and self._unfinished():
            programs = self._log.recent("", _main_frame())
            return _collective(self._latest[0], self._calls, programs), last
        return None, last

    def versions(self) -> dict[str, str]:
        return {"JAX": self._jax.__version__, "jaxlib": self._jax.lib.__version__}

    def settings(self) -> dict[str, str]:
        return {name: str(getattr(self._jax.config, name, None)) for name in _SETTINGS}

    def _calling(self) -> str:
        """Return the name of the multi-process program that the main thread is calling, or ""."""
        if (program := self._first_call) is not None:
            return _name_of(program) if _spans_processes(program) else ""
        top = _main_frame() if self._sites else None
        return self._sites.get((id(top.f_code), top.f_lasti), "") if top else ""

    def _unfinished(self) -> bool:
        results = [ref() for ref in (self._latest[1] if self._latest else ())]
        return any(r is not None and not r.is_deleted() and not r.is_ready() for r in results)

    def _watch_calls(self) -> None:
        api: Any = sys.modules["jax._src.api"]
        if not hasattr(api, "_post_hook_state"):
            _share_hook_before_0_8(api, self._after_call)
            return
        api._post_hook_state = slot = _SharedPostHook(api._post_hook_state, self._after_call)
        slot.set_global(slot.get_global())

    def _after_call(self, function: Any, _args: Any, _kwargs: Any, result: Any) -> None:
        """JAX calls this after each call of a function except the first."""
        if not self._stepping and _is_user_function(function):
            self._stepping = True
            self._page.set_stepping()
        if sys.exception() is not None and _is_user_function(function):
            unwinding.note_step()
        caller = sys._getframe().f_back
        name = self._record_call(function, result, caller)
        if self._calls and caller:
            site = id(caller.f_code), caller.f_lasti
            if (known := self._sites.get(site, name)) != name:
                self._shared_sites.add(site)
            if known or not name:
                self._sites[site] = name

    def _record_call(self, function: Any, result: Any, caller: FrameType | None) -> str:
        """Returns the program's name if it spans processes."""
        self._page.beat()
        last = _end_leaf(result, -1)
        if getattr(last, "is_fully_addressable", True):
            return ""
        ends = [leaf for leaf in (_end_leaf(result, 0), last) if leaf is not None]
        name = _name_of(function)
        self._log.record(name, caller)
        self._latest = name, [weakref.ref(leaf) for leaf in ends]
        self._calls += 1
        self._page.set_collectives(self._calls)
        return name

    def _watch_first_calls(self) -> None:
        executor = sys.modules["jax._src.interpreters.pxla"].ExecuteReplicated
        execute = executor.__call__

        @functools.wraps(execute)
        def execute_and_record(program: Any, *args: Any) -> Any:
            self._examine(program)
            self._first_call = program
            try:
                result = execute(program, *args)
            finally:
                self._first_call = None
            self._record_call(program, result, None)
            return result

        executor.__call__ = execute_and_record

    def _examine(self, program: Any) -> None:
        try:
            if program not in self._examined and _spans_processes(program):
                self._examined.add(program)
                devices = program.out_handler.out_shardings[0].device_set
                processes = self._jax.process_count(program.backend)
                self._log.add_version(_name_of(program), program.xla_executable, processes, devices)
        except Exception as error:
            failed(apis.PROGRAM_COLLECTIVES, error)

    def _watch_compiles(self) -> None:
        def listener(change: int) -> Callable[..., None]:
            def listen(event: str, *_: Any, **__: Any) -> None:
                if event.startswith(_COMPILE_EVENTS):
                    with self._counting:
                        self._compiles = max(0, self._compiles + change)
                        self._page.set_compiling(self._compiles > 0)

            return listen

        self._jax.monitoring.register_scalar_listener(listener(+1))
        self._jax.monitoring.register_event_duration_secs_listener(listener(-1))

    def _watch_programs(self) -> None:
        compiler: Any = sys.modules["jax._src.compiler"]
        compile_program = compiler.compile_or_get_cached
        signature = inspect.signature(compile_program)
        # The arguments are taken by name, because their positions differ between releases.
        wanted = operator.itemgetter("backend", "computation", "executable_devices")
        wanted(signature.parameters)

        @functools.wraps(compile_program)
        def describe_and_compile(*args: Any, **kwargs: Any) -> Any:
            try:
                self._describe(*wanted(signature.bind(*args, **kwargs).arguments))
            except Exception as error:
                failed(apis.PROGRAMS, error)
            return compile_program(*args, **kwargs)

        compiler.compile_or_get_cached = describe_and_compile

    def _describe(self, backend: Any, module: Any, devices: Any) -> None:
        """Only a program that all processes run must be the same in all of them."""
        processes = len({device.process_index for device in devices})
        shared = processes > 1 and processes == self._jax.process_count(backend.platform)
        if shared and self._programs.total() < _MAX_PROGRAMS:
            name = module.operation.attributes["sym_name"].value
            self._programs[name] += 1
            text = module.operation.get_asm(
                enable_debug_info=False, large_elements_limit=_LARGEST_CONSTANT
            )
            fact = f"compiled program {name} ({self._programs[name]})"
            self._link.send(RankFacts({fact: fingerprint(text.encode())}))


def _is_user_function(function: Any) -> bool:
    return not str(getattr(function, "__module__", "")).startswith(("jax.", "elaunch.frameworks."))


def _spans_processes(program: Any) -> bool:
    return not all(each.is_fully_addressable for each in program.out_handler.out_shardings)


def _name_of(function: Any) -> str:
    """A jitted function and its compiled programs get the same name."""
    if name := getattr(function, "__name__", None):
        return str(name)
    return str(getattr(function, "name", "a program")).removeprefix("jit(").removesuffix(")")


def _main_frame() -> FrameType | None:
    return thread_states.frame_of(threading.main_thread())


def _collective(name: str, number: int, programs: tuple[ProgramCall, ...] = ()) -> Collective:
    return Collective(f"the collectives of {encodable(name)}", "", number, programs=programs)


def _end_leaf(tree: Any, end: int) -> Any:
    """Return a tree's first (0) or last (-1) array. Flattening a large tree would be too slow."""
    for _ in range(16):
        if hasattr(type(tree), "is_ready"):
            return tree
        if not isinstance(tree, tuple | list | dict):
            tree = getattr(tree, "__dict__", ())
        children = tree.values() if isinstance(tree, dict) else tree
        ordered = reversed(children) if end else iter(children)
        tree = next((child for child in ordered if _may_hold_arrays(child)), None)
        if tree is None:
            break
    return None


def _may_hold_arrays(node: Any) -> bool:
    if isinstance(node, tuple | list | dict):
        return len(node) > 0
    return hasattr(type(node), "is_ready") or (hasattr(node, "__dict__") and not callable(node))
