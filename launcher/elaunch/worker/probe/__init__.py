"""The probe: what a rank does, unasked, so that an unchanged script can be watched.

Each framework's sensor is in `frameworks/`.
"""

import faulthandler
import functools

from elaunch import frameworks, processes
from elaunch.frameworks import private_apis
from elaunch.frameworks.imports import after_imports
from elaunch.status_page import STACKS_SIGNAL
from elaunch.worker.link import Link
from elaunch.worker.probe.lookout import Lookout


def install(link: Link) -> Lookout:
    """The lookout starts with the first framework that the script imports."""
    lookout, seat = Lookout(link), link.seat
    if seat is None:
        return lookout
    if seat.page >= 0:  # a Python inside a program gets its page only once it trains
        faulthandler.register(STACKS_SIGNAL, seat.page, all_threads=True)
    processes.allow_tracing_from(seat.run.launcher_pid)
    private_apis.warn_through(link.warn_once)
    hooks = []
    for framework in frameworks.every():
        add_sensor = functools.partial(lookout.add, framework.name)
        hooks += framework.hooks(link, seat.run.timeouts, add_sensor)
        hooks += private_apis.checks(framework.private_apis)
    after_imports(hooks)
    return lookout
