"""No framework and no API: it notes what it sees, and ends when all ranks have started."""

import os
import subprocess
import sys
import time

from script import ATTEMPT, FOLDER, RANK, note, rank_fault

facts = {"argv": sys.argv, "cwd": os.getcwd(), "path": sys.path[0], "name": __name__}
note("start", env=dict(os.environ), modules=sorted(sys.modules), **facts)
print(f"out of rank {RANK}")
print(f"err of rank {RANK}", file=sys.stderr)
if os.environ.get("DAEMON"):
    sleeper = [sys.executable, "-c", "import signal; signal.pause()"]
    note("daemon", child=subprocess.Popen(sleeper, start_new_session=True).pid)
rank_fault("start")
(FOLDER / f"here-{ATTEMPT}-{RANK}").touch()
while len(list(FOLDER.glob(f"here-{ATTEMPT}-*"))) < int(os.environ["WORLD_SIZE"]):
    time.sleep(0.02)
rank_fault("end")
