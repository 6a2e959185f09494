"""The torch workloads' lines that only a GPU reaches, each beside its stand-in for a rehearsal."""

import ctypes
import threading
import time
import types
from collections.abc import Callable
from pathlib import Path

import torch
from script import ATTEMPT, RANK, note, sleep_for_good
from sharing import ON_GPU

DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
BACKEND = "nccl" if ON_GPU else "gloo"

_FIVE_MINUTES = 600 * 10**9  # in cycles, so that even a kernel that nobody kills comes to an end
_INVALID_FLAGS = 0xFFFF


def synchronize() -> None:
    torch.get_device_module(DEVICE).synchronize()


def fail_an_assertion() -> None:
    if not ON_GPU:
        raise RuntimeError("CUDA error: device-side assert triggered")
    torch.zeros(4, device=DEVICE)[torch.tensor([99], device=DEVICE)].item()


def exhaust_memory() -> None:
    if not ON_GPU:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1024.00 MiB.")
    kept = []
    while True:
        kept.append(torch.empty(1 << 30, dtype=torch.uint8, device=DEVICE))


def hang_a_kernel() -> None:
    """On a GPU it returns at once, and Python runs on."""
    if not ON_GPU:
        note("kernel", running=True)
        sleep_for_good()
    synchronize()
    torch.cuda._sleep(_FIVE_MINUTES)
    note("kernel", running=not torch.cuda.current_stream().query())


def captured(work: Callable[[], object]) -> Callable[[], object]:
    """Returns what replays it. The capture stays open while elaunch's probe looks a few times."""
    if not ON_GPU:
        module = torch.nn.Identity()  # whose calls count as progress
        return lambda: module(work())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
        time.sleep(1)
    return graph.replay


def watch_side_streams() -> Callable[[], bool]:
    """Returns whether any has work left. torch hands out the same 32 streams in turn."""
    streams = [torch.cuda.Stream() for _ in range(64 if ON_GPU else 0)]
    return lambda: not all(stream.query() for stream in streams)


def pinned_slots() -> list[bool]:
    """For each mapping of a snapshot's memory, whether CUDA has it pinned."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    starts = [int(line.split("-")[0], 16) for line in maps if "memfd:elaunch-snapshot" in line]
    first_bytes = [(ctypes.c_uint8 * 1).from_address(start) for start in starts]
    return [torch.frombuffer(each, dtype=torch.uint8).is_pinned() for each in first_bytes]


def refuse_pinning() -> None:
    """The real call gets flags that CUDA rejects, so it also leaves its real error behind."""
    if not ON_GPU:
        return
    runtime = torch.cuda.cudart()

    def register(address: int, size: int, _flags: int) -> object:
        error = runtime.cudaHostRegister(address, size, _INVALID_FLAGS)
        note("refused", error=int(error))
        return error

    refusing = types.SimpleNamespace(**vars(runtime) | {"cudaHostRegister": register})
    torch.cuda.cudart = lambda: refusing


def keep_flight_records() -> None:
    """The recorder's own words go into the archive, for when elaunch has misread them."""
    name = "_dump_nccl_trace_json" if ON_GPU else "_dump_fr_trace_json"

    def keep(dump: Callable[[], bytes]) -> None:
        while True:
            time.sleep(4)
            Path(f"recorder-attempt-{ATTEMPT}-rank-{RANK}.json").write_bytes(dump())

    if dump := getattr(torch._C._distributed_c10d, name, None):
        threading.Thread(target=keep, args=(dump,), daemon=True).start()
