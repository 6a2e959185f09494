"""What the workloads share: notes for the test to read, and faults at chosen moments.

RANK_FAULTS is a list such as "kill 1 13, raise 0 20": what happens, to which rank, at which moment.
A fourth word names the only attempt in which it may.
Each entry fires once, whatever restarts follow, and leaves a note that it did.
"""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

FOLDER = Path(os.environ["NOTES"])
RANK = int(os.environ.get("RANK", "0"))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
FOLDER.mkdir(exist_ok=True)

DEVICE_ERROR = "E0101 cuda_executor.cc:42] could not synchronize: CUDA_ERROR_ILLEGAL_ADDRESS"
XLA_WARNING = (
    "E0101 rendezvous.cc:92] This thread has been waiting for `all reduce` for 10 seconds and may "
    "be stuck. Expected 8 threads to join the rendezvous, but not all of them arrived on time."
)


def note(what, **facts):
    facts |= {"what": what, "rank": RANK, "pid": os.getpid(), "time": time.time()}
    with (FOLDER / "notes.jsonl").open("a") as file:
        file.write(json.dumps(facts) + "\n")


def rank_fault(moment, job=None):
    """Returns the kind, for those that only the workload can bring about."""
    for number, entry in enumerate(filter(None, os.environ.get("RANK_FAULTS", "").split(","))):
        kind, rank, when, attempt = [*entry.split(), str(ATTEMPT)][:4]
        fired = FOLDER / f"fired-{number}"
        if (rank, when, attempt) == (str(RANK), str(moment), str(ATTEMPT)) and not fired.exists():
            fired.touch()
            note("rank_fault", kind=kind)
            happen(kind, job)
            return kind
    return None


def sleep_for_good():
    threading.Event().wait()


def spin_for_good():
    while True:
        pass


def compute_for(seconds):
    """Uses about a tenth of a core, so that the machine stays usable."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        burst = time.thread_time() + 0.02
        while time.thread_time() < burst:
            pass
        time.sleep(0.18)


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).pause()


def wait_for_the_disk():
    """The kernel keeps a process in state D until the child that it is starting has begun."""
    pipe = FOLDER / f"pipe-{os.getpid()}"
    os.mkfifo(pipe)
    os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, pipe, 0, 0)])


def happen(kind, job):
    match kind:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "raise":
            raise ValueError("a poisoned batch")
        case "leave":
            os._exit(0)
        case "hang":
            sleep_for_good()
        case "spin":
            spin_for_good()
        case "tokenise":
            compute_for(360)
        case "pause":
            import pauses

            pauses.PAUSES[os.environ["PAUSE"]](90)
        case "debugger":
            os.dup2(os.pipe()[0], 0)
            breakpoint()
        case "gil":
            hold_the_gil()
        case "disk":
            wait_for_the_disk()
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "abort":
            print("F0101 ptxas exited with non-zero error code 65280", file=sys.stderr)
            os.abort()
        case "segfault":
            ctypes.string_at(0)
        case "quit":
            sys.exit(0)
        case "linger":
            threading.Thread(target=sleep_for_good).start()
            sys.exit(3)
        case "device" | "stuck":
            print(DEVICE_ERROR if kind == "device" else XLA_WARNING, file=sys.stderr)
            sleep_for_good()
        case "stray" if "jax" in sys.modules:
            from jax.experimental import multihost_utils

            multihost_utils.process_allgather(sys.modules["numpy"].zeros(5))
        case "stray":
            torch = sys.modules["torch"]
            torch.distributed.broadcast(torch.zeros(5), src=0)
        case "wait":  # until the test lets it go on
            while not (FOLDER / "go").exists():
                time.sleep(0.02)
        case "save":
            job.save()
        case "stop":
            job.stop()
