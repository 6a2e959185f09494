"""The private APIs of JAX that elaunch patches or relies on."""

import sys

from elaunch.frameworks.private_apis import PrivateApi

INITIALIZE = PrivateApi(
    "jax.distributed.initialize",
    "jax",
    ("distributed.initialize",),
    "a script must pass it the coordinator's address and its rank",
    patched=True,
)
PREEMPTION = PrivateApi(
    "its preemption service",
    "jax",
    ("jax._src.distributed:global_state.preemption_sync_manager",),
    "a rank of an unchanged script ignores SIGTERM, and is killed after timeouts.shutdown",
)
BACKEND_START = PrivateApi(
    "a way to see its back ends start",
    "jax",
    ("jax._src.xla_bridge:backends", "jax._src.xla_bridge:_backend_errors"),
    "an unchanged script whose accelerator fails to start may continue on the CPU",
    patched=True,
)
GLOO_ADDRESS = PrivateApi(
    "a choice of address for its CPU collectives",
    "jax",
    ("jax._src.lib:_jax.make_gloo_tcp_collectives",),
    "it ignores GLOO_SOCKET_IFNAME, and fails if the host's name does not resolve",
    patched=True,
)
STORE = PrivateApi(
    "the coordinator's key-value store",
    "jax",
    ("jax._src.distributed:global_state.client",),
    "several ranks cannot save a checkpoint together",
)
CALLS = PrivateApi(
    "a hook after jitted calls",
    "jax",
    ("jax._src.api:_nan_check_posthook",),  # the hook's own slot has moved between releases
    "the steps of an unchanged script are not seen",
    patched=True,
)
FIRST_CALLS = PrivateApi(
    "the first call of a compiled program",
    "jax",
    ("jax._src.interpreters.pxla:ExecuteReplicated.__call__",),
    "a rank that waits in a program's first call is not seen to wait",
    patched=True,
)
COMPILES = PrivateApi(
    "its compile events",
    "jax",
    ("monitoring.register_scalar_listener", "monitoring.register_event_duration_secs_listener"),
    "compiling counts against a step's deadline",
    patched=True,
)
PROGRAMS = PrivateApi(
    "the programs that it compiles",
    "jax",
    ("jax._src.compiler:compile_or_get_cached",),
    "the ranks' programs are not compared",
    patched=True,
)
PROGRAM_COLLECTIVES = PrivateApi(
    "the collectives of a compiled program",
    "jax",
    ("jax._src.lib:_jax.LoadedExecutable.hlo_modules",),
    "a desync is reported as a hang",
)
CACHE_READS = PrivateApi(
    "reads of its compile cache",
    "jax",
    ("jax._src.compilation_cache:get_executable_and_time",),
    "a cache entry that a kill has truncated is compiled again in every attempt",
    patched=True,
)
CACHE_WRITES = PrivateApi(
    "writes to its compile cache",
    "jax",
    ("jax._src.compilation_cache:put_executable_and_time", "jax._src.compiler:_cache_write"),
    "on the CPU, all ranks but the first compile again after a restart",
    patched=True,
)
BACKENDS = PrivateApi(
    "whether its back ends have started",
    "jax",
    (
        "jax._src.xla_bridge:backends_are_initialized",
        "jax._src.xla_bridge:_plugins_registered",
        "jax._src.xla_bridge:_backend_errors",
    ),
    "a warm start may fork ranks that hang; set restart.warm=false if they do",
)
CURRENT_MESH = PrivateApi(
    "the mesh that a script has set",
    "jax",
    ("jax._src.mesh:get_concrete_mesh",),
    "the result of jax.eval_shape on a mesh cannot be restored into",
    applies=lambda: not hasattr(sys.modules["jax"].sharding, "get_mesh"),  # up to 0.8.0
)
WEAK_TYPES = PrivateApi(
    "a way to make weakly typed arrays",
    "jax",
    ("jax._src.lax.lax:_convert_element_type",),
    "a restored Python scalar may promote other arrays to a wider type",
)

ALL = tuple(api for api in list(globals().values()) if isinstance(api, PrivateApi))
