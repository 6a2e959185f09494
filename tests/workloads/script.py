"""What the workloads share: notes for the test to read, and mishaps at chosen moments.

MISHAPS is a list such as "kill 1 13, raise 0 20": what happens, to which rank, at which moment.
Each entry fires once, whatever restarts follow, and leaves a note that it did.
"""

import json
import os
import signal
import threading
import time
from pathlib import Path

FOLDER = Path(os.environ["NOTES"])
RANK = int(os.environ.get("RANK", "0"))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
FOLDER.mkdir(exist_ok=True)


def note(what, **facts):
    facts |= {"what": what, "rank": RANK, "pid": os.getpid(), "time": time.time()}
    with (FOLDER / "notes.jsonl").open("a") as file:
        file.write(json.dumps(facts) + "\n")


def mishap(moment, job=None):
    for number, entry in enumerate(filter(None, os.environ.get("MISHAPS", "").split(","))):
        kind, rank, when = entry.split()
        fired = FOLDER / f"fired-{number}"
        if (rank, when) == (str(RANK), str(moment)) and not fired.exists():
            fired.touch()
            note("mishap", kind=kind)
            _happen(kind, job)
            return


def _happen(kind, job):
    match kind:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "raise":
            raise ValueError("a poisoned batch")
        case "leave":
            os._exit(0)
        case "hang":
            threading.Event().wait()
        case "wait":  # until the test lets it go on
            while not (FOLDER / "go").exists():
                time.sleep(0.02)
        case "save":
            job.save()
        case "stop":
            job.stop()
