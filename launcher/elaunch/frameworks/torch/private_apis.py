"""The private APIs of torch that elaunch patches or relies on."""

import sys

from elaunch.frameworks.private_apis import PrivateApi, version_of

_C10D = "torch._C._distributed_c10d"


def _has_nccl() -> bool:
    dist = sys.modules["torch.distributed"]
    return bool(dist.is_available() and dist.is_nccl_available())


PROCESS_GROUPS = PrivateApi(
    "its default timeouts and its rendezvous",
    "torch.distributed",
    (
        "distributed_c10d.default_pg_timeout",
        "distributed_c10d.default_pg_nccl_timeout",
        "torch.distributed.rendezvous:TCPStore",
    ),
    "a stuck rendezvous names no culprit, and torch's own timeouts apply",
    patched=True,
)
BACKEND_NAME = PrivateApi(
    "torch.distributed.get_backend",
    "torch.distributed",
    ("get_backend",),
    'the back end of a GPU job is called "cpu:gloo,cuda:nccl", and not "nccl"',
)
CUDA_START = PrivateApi(
    "a way to see CUDA start",
    "torch",
    ("_C._cuda_getDeviceCount", "cuda._lazy_call"),
    "an unchanged script whose CUDA fails to start may continue on the CPU",
    patched=True,
    applies=lambda: bool(sys.modules["torch"].backends.cuda.is_built()),
)
STORE = PrivateApi(
    "the process group's store",
    "torch.distributed",
    ("distributed_c10d._get_default_store",),
    "several ranks cannot save a checkpoint together",
)
GROUP_NAMES = PrivateApi(
    "the names of process groups",
    "torch.distributed",
    ("distributed_c10d._world.pg_names", "distributed_c10d._world.pg_group_ranks"),
    "a hang names no collective and may name no culprit",
)
GLOO_RECORDER = PrivateApi(
    "gloo's flight recorder",
    "torch.distributed",
    (f"{_C10D}:_dump_fr_trace_json",),
    "elaunch records gloo's collectives itself, more slowly and only in a job without NCCL",
    since=(2, 8),
)
DISPATCHER = PrivateApi(
    "a way to intercept collectives",
    "torch.distributed",
    (
        "ProcessGroup.unbox",
        "Work.unbox",
        "torch._C:_dispatch_keyset_full_after",
        "torch:_disable_dynamo",
    ),
    "a desync in gloo is not seen, and a hang in DDP may name no culprit",
    applies=lambda: version_of("torch") < GLOO_RECORDER.since,
)
NCCL_RECORDER = PrivateApi(
    "NCCL's flight recorder",
    "torch.distributed",
    (f"{_C10D}:_dump_nccl_trace_json",),
    "a hang in NCCL names no collective and may name no culprit",
    applies=_has_nccl,
)
NCCL2_RECORDER = PrivateApi(
    "the flight recorder of ProcessGroupNCCL2",
    "torch.distributed",
    (f"{_C10D}:_dump_fr_trace_json", f"{_C10D}:FlightRecorderHook"),
    "a hang in NCCL names no collective and may name no culprit",
    applies=lambda: version_of("torch") >= (2, 15) and _has_nccl(),
)
CALL_SITES = PrivateApi(
    "the stacks in its flight recorder",
    "torch.distributed",
    (f"{_C10D}:_dump_fr_trace",),
    "a desync between two ranks may name the wrong one",
    applies=lambda: version_of("torch") >= GLOO_RECORDER.since,
)
NEW_GROUPS = PrivateApi(
    "the creation of process groups",
    "torch",
    ("distributed.distributed_c10d._new_process_group_helper",),
    "its flight recorder may be off, and a hang may last until timeouts.collective",
    patched=True,
)
BATCHES = PrivateApi(
    "the result of a batch of sends and receives",
    "torch",
    (
        "distributed.ProcessGroup._start_coalescing",
        "distributed.ProcessGroup._end_coalescing",
        "distributed.Work.get_future_result",
    ),
    "a rank that waits in batch_isend_irecv is not seen to wait",
    patched=True,
    applies=lambda: hasattr(sys.modules.get(_C10D), "ProcessGroupNCCL2"),
)
CUDA_GRAPHS = PrivateApi(
    "the capture and replay of CUDA graphs",
    "torch",
    ("cuda.CUDAGraph.capture_begin", "cuda.CUDAGraph.capture_end", "cuda.CUDAGraph.replay"),
    "replays do not count as progress",
    patched=True,
)
WORK_WAIT = PrivateApi(
    "the wait for a collective",
    "torch",
    (f"{_C10D}:Work.wait", "_C._dynamo.eval_frame"),
    "a rank that waits for a send or a receive is not seen to wait",
    patched=True,
)
TRANSFERS = PrivateApi(
    "the peers of sends and receives",
    "torch",
    (
        f"{_C10D}:ProcessGroup.send",
        f"{_C10D}:ProcessGroup.recv",
        f"{_C10D}:ProcessGroup.recv_anysource",
        "_C._dynamo.eval_frame",
    ),
    "a hang between pipeline stages may name no culprit",
    patched=True,
)
SIZED_CALLS = PrivateApi(
    "the inputs of a collective",
    "torch",
    (
        f"{_C10D}:ProcessGroup.allreduce",
        f"{_C10D}:ProcessGroup.broadcast",
        f"{_C10D}:ProcessGroup.allgather",
    ),
    "if gloo aborts on collectives of different sizes, the wrong rank may be blamed",
)
OPTIMIZER_STEPS = PrivateApi(
    "a hook after optimizer steps",
    "torch",
    ("torch.optim.optimizer:register_optimizer_step_post_hook", "compiler.is_compiling"),
    "the steps of an unchanged script are not counted",
    patched=True,
)
COMPILED_CALLS = PrivateApi(
    "the entry into compiled code",
    "torch._dynamo.eval_frame",
    ("_callback_from_stance",),
    "forward calls do not count as progress once torch.compile is imported",
    patched=True,
)
COMPILE_LOCK = PrivateApi(
    "the compiler's lock",
    "torch._dynamo.convert_frame",
    ("compile_lock.acquire",),
    "the time that torch.compile takes counts against a step's deadline",
)
DDP_BUCKETS = PrivateApi(
    "the order of DDP's buckets",
    "torch.nn.parallel",
    (
        "torch.distributed:Reducer._push_all_rebuilt_params",
        "torch.distributed:Reducer._rebuild_buckets",
    ),
    "with three or more ranks, DDP resumes bit for bit only with find_unused_parameters=True",
    patched=True,
)
LOADER_SIGNALS = PrivateApi(
    "the signal handlers of DataLoader workers",
    "torch.utils.data._utils.signal_handling",
    ("_set_worker_signal_handlers",),
    "a scheduler's SIGTERM to all processes may end a rank before it has saved",
    patched=True,
)
INDUCTOR_BUILDS = PrivateApi(
    "the commands of Inductor's C++ builds",
    "torch._inductor.cpp_builder",
    ("CppBuilder.build", "CppBuilder.get_target_file_path", "CppBuilder.get_command_line"),
    "a kill during a build may leave a broken library in torch.compile's cache",
    patched=True,
)
EXTENSION_LOCKS = PrivateApi(
    "the lock of C++ extension builds",
    "torch.utils.cpp_extension",
    ("FileBaton.try_acquire", "FileBaton.release"),
    "a kill during a build leaves a lock file for which later attempts wait",
    patched=True,
    applies=lambda: version_of("torch") < (2, 14),
)
CUDA_FORKS = PrivateApi(
    "its check for a fork after CUDA has started",
    "torch",
    ("cuda._is_in_bad_fork",),
    "a warm start may fork ranks that cannot use CUDA; set restart.warm=false if they fail",
)
SHARD_OFFSETS = PrivateApi(
    "the offsets of a DTensor's shards",
    "torch.distributed.tensor",
    ("torch.distributed.tensor._utils:compute_local_shape_and_global_offset",),
    "DTensors cannot be saved",
)
TENSOR_INTERNALS = PrivateApi(
    "the version and the storage of a tensor",
    "torch",
    ("Tensor._version", "UntypedStorage._cdata"),
    "empty tensors and tensors on a GPU cannot be saved",
)

ALL = tuple(api for api in list(globals().values()) if isinstance(api, PrivateApi))
