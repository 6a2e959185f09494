"""`elaunch doctor [KEY=VALUE ...] [--json] [--private-apis]`."""

import argparse
import json

import msgspec

from elaunch.doctor.results import CheckResult, CheckStatus
from elaunch.protocol.errors import UsageError
from elaunch.protocol.text import count, printable

_MARKS: dict[CheckStatus, str] = {"ok": "✓", "warning": "!", "failure": "✗"}
_NAME_WIDTH = 16


def main(words: list[str]) -> int:
    about = "Check that this node can run a job, and say how to fix what it cannot."
    parser = argparse.ArgumentParser("elaunch doctor", description=about, allow_abbrev=False)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="the job's settings, such as checkpoint.url=URL",
    )
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")
    parser.add_argument(
        "--private-apis",
        action="store_true",
        help="only list the private APIs that elaunch uses, and whether each one attaches",
    )
    arguments, unknown = parser.parse_known_intermixed_args(words)
    # argparse would quote these as they are, and one may hold a secret.
    for word in unknown or [word for word in arguments.overrides if "=" not in word]:
        raise UsageError(
            f"doctor takes only --json, --private-apis and settings such as run.dir=DIR, not {word}"
        )

    from elaunch.config.compose import compose
    from elaunch.doctor.checklist import list_private_apis, run_checks
    from elaunch.doctor.runner import ChecksInterrupted

    results: list[CheckResult] = []

    def show(result: CheckResult) -> None:
        results.append(result)
        if not arguments.json:
            print(printable(_lines(result)), flush=True)

    try:
        if arguments.private_apis:
            list_private_apis(show)
        else:
            run_checks(compose(arguments.overrides, []), show)
    except ChecksInterrupted as stopped:
        return 128 + stopped.number
    statuses = [result.status for result in results]
    if arguments.json:
        worst = max(statuses, key=list(_MARKS).index)
        checks = [msgspec.structs.asdict(result) for result in results]
        print(json.dumps({"status": worst, "checks": checks}, indent=2))
    else:
        warnings, failures = (count(statuses.count(it), it) for it in ("warning", "failure"))
        print(f"\n{statuses.count('ok')} ok, {warnings}, {failures}")
    return int("failure" in statuses)


def _lines(result: CheckResult) -> str:
    line = f"{_MARKS[result.status]} {result.name:{_NAME_WIDTH}}  {result.summary}"
    return f"{line}\n  {'':{_NAME_WIDTH}}  fix: {result.fix}" if result.fix else line
