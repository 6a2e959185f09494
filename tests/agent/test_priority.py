"""A background process yields its core, and needs no privilege to get its priority back."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from elaunch.system import priority

AS_NOBODY = """
import os, threading
from elaunch.system import priority
if os.getuid() == 0:
    os.setuid(65534)
threading.Thread(target=threading.Event().wait, daemon=True).start()
for change in (priority.lower, priority.restore):
    change([os.getpid()])
    print([os.sched_getscheduler(each.native_id) for each in threading.enumerate()])
"""


def test_any_user_can_lower_and_restore_every_thread():
    done = subprocess.run([sys.executable, "-c", AS_NOBODY], capture_output=True, text=True)
    expected = [str([policy] * 2) for policy in (os.SCHED_BATCH, os.SCHED_OTHER)]
    assert done.stdout.splitlines() == expected, done.stderr


@pytest.mark.drill
def test_a_throttled_process_takes_a_small_share_of_a_busy_core():
    command = [
        "taskset",
        "-c",
        str(min(os.sched_getaffinity(0))),
        "sh",
        "-c",
        "while :; do :; done",
    ]
    front, back = both = [psutil.Popen(command, start_new_session=True) for _ in range(2)]
    try:
        throttle, began = priority.CpuThrottle(lambda: [front.pid]), time.monotonic()
        while sum(front.cpu_times()[:2]) < 4:
            time.sleep(0.1)
            throttle.pause_if_needed([back.pid], time.sleep)
        # Unthrottled, it takes half of the time. Beside other work, it may take up to a quarter.
        assert 0.1 < sum(back.cpu_times()[:2]) < (time.monotonic() - began) / 3
    finally:
        for each in both:
            each.kill()
            each.wait()
