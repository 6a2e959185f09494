"""Runs one case in the working directory. Usage: one_case.py NAME SECONDS

A failure leaves one line in failure.txt, and prints all that is needed to understand it.
"""

import signal
import sys
import traceback
from pathlib import Path

from case import Launches, load_cases

import harness

SHOWN = 6000  # characters of each launch's output; the archive has the rest


class TimeIsUp(BaseException):
    pass


def explain(error, launches):
    frames = traceback.extract_tb(error.__traceback__)
    place = [frame for frame in frames if Path(frame.filename).name.startswith("cases_")][-1]
    message = " ".join(str(error).split())
    if len(message) > 200:  # a launch's whole output, whose end says most
        message = f"... {message[-200:]}"
    Path("failure.txt").write_text(f"{place.line}: {message or type(error).__name__}")
    traceback.print_exception(error)
    for file in sorted(Path().glob("**/output*")):
        print(f"---- {file}\n{file.read_text(errors='replace')[-SHOWN:]}")
    launches.print_stacks()


def main(name, seconds):
    def time_is_up(*_):
        raise TimeIsUp(f"no result within {seconds:.0f} s")

    case = load_cases()[name]
    harness.PATIENCE = float("inf")  # the case has one limit for all of its waits
    signal.signal(signal.SIGALRM, time_is_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    with Launches() as launches:
        try:
            case.body(launches)
        except BaseException as error:
            signal.alarm(0)
            explain(error, launches)
            return 1
        signal.alarm(0)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], float(sys.argv[2])))
