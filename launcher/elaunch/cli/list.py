"""`elaunch list [FOLDER|URL] [--json]`."""

import argparse
import json
import time
from typing import Any

from elaunch.protocol.text import format_duration, printable
from elaunch.steering.listing import DEFAULT_FOLDER, list_runs
from elaunch.system.redaction import redact

_COLUMNS = ("name", "state", "step", "ranks", "incidents", "updated", "run")


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser("elaunch list", description="List runs, the latest first.")
    parser.add_argument(
        "place",
        nargs="?",
        default=DEFAULT_FOLDER,
        metavar="FOLDER|URL",
        help=f"a folder of runs, or a URL above their checkpoint.url (default: {DEFAULT_FOLDER})",
    )
    parser.add_argument("--json", action="store_true", help="print a list, for programs")
    arguments = parser.parse_args(words)
    runs = list_runs(arguments.place)
    if arguments.json:
        print(json.dumps(runs, indent=2))
    elif not runs:
        print(printable(f"there are no runs in {redact(arguments.place)}"))
    else:
        rows = [_COLUMNS, *map(_row, runs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _row(run: dict[str, Any]) -> tuple[str, ...]:
    step = f"{run['step']}/{run['total_steps']}" if run["total_steps"] else run["step"]
    age = run["updated"] and f"{format_duration(round(max(0, time.time() - run['updated'])))} ago"
    cells = (run["name"], run["state"], step, run["world_size"], run["incidents"], age, run["path"])
    return tuple("-" if it is None else printable(str(it)).replace("\n", " ") for it in cells)
