"""`FOLDER KILLS`: kill a process that saves without pause, and check what it leaves, many times.

Where a kill lands depends on the machine's load, so it goes on until KILLS have cut a save short.
"""

import itertools
import os
import random
import signal
import sys
import time
import warnings
from pathlib import Path

from jobs import checkpoints_at, require_whole, store

import elaunch

warnings.simplefilter("error", UserWarning)  # which is how `load` reports a damaged checkpoint
folder, size, chance = Path(sys.argv[1], "stored"), 3 << 20, random.Random(0)
began = time.monotonic()
store(checkpoints_at(folder, keep=1), 1, 2, 3, size=size)
one_save = (time.monotonic() - began) / 3

newest, kills, cut_short = 3, 0, 0
while cut_short < int(sys.argv[2]):
    kills += 1
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            checkpoints = checkpoints_at(folder, keep=1)
            for step in itertools.count(newest + 1):
                os.write(writer, b"%d\n" % (step - 1))  # the last step known to be committed
                store(checkpoints, step, size=size)
        finally:
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader) as reports:
        # Every second process finishes a save first, so the kills also land among commits.
        seen = [reports.readline() for _ in range(1 + kills % 2)]
        time.sleep(chance.random() * 2 * one_save)
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        confirmed = int([*seen, *reports][-1])
    cut_short += any(not (step / "manifest.json").exists() for step in folder.glob("step-*"))
    newest = require_whole(elaunch.load(folder))
    assert newest in (confirmed, confirmed + 1)

store(checkpoints_at(folder, keep=1), newest + 1)
assert len(list(folder.glob("step-*/*"))) == 2, "every abandoned file is gone"
print(kills, newest - 3)
