"""`elaunch drill [--steps N] [--faults LIST] [--seed N] [--json] <the usual arguments>`."""

import argparse
import dataclasses
import json
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn, get_args

from elaunch.cli import run, torchrun
from elaunch.cli.command_line import CommandLine, parse, take_out
from elaunch.config.compose import compose
from elaunch.drill.faults import HANGS, FaultKind
from elaunch.drill.runner import FEWEST_FOR_SPIKE, FEWEST_STEPS, Drill, DrillOptions
from elaunch.drill.table import DrillTable
from elaunch.drill.workspace import DrillCommand
from elaunch.protocol.errors import UsageError, did_you_mean
from elaunch.protocol.text import count, encodable
from elaunch.system.redaction import redact

_OPTIONS = {"--steps": True, "--faults": True, "--seed": True, "--json": False}
_FAULTS: tuple[FaultKind, ...] = get_args(FaultKind)
_USUAL_FAULTS = "kill,freeze,hang,preempt"
_HOW_IT_RUNS = {"script": [], "module": ["--module"], "program": ["--no-python"]}


def main(words: list[str]) -> int:
    own, usual = take_out(words, _OPTIONS)
    parser, line = _parser(), parse(usual)
    if line.action == "help":
        parser.print_help()
        return 0
    given = parser.parse_args(own)
    if given.steps < FEWEST_STEPS:
        raise UsageError(f"--steps={given.steps} is too few: a drill needs {FEWEST_STEPS} or more")
    kinds = _faults(_USUAL_FAULTS if given.faults is None else given.faults)
    if "spike" in kinds and given.steps < FEWEST_FOR_SPIKE:
        raise UsageError(
            f"--steps={given.steps} is too few: a spike needs {FEWEST_FOR_SPIKE} or more"
        )
    command, notices = command_of(line)
    request = run.request_of(parse(command.words(Path("runs/drill"))))
    if (
        given.faults is None
        and request.restart.on_spike == "rollback"
        and given.steps >= FEWEST_FOR_SPIKE
    ):
        kinds.append("spike")
    options = DrillOptions(given.steps, kinds, given.seed)
    if request.timeouts.on_expiry == "warn" and {"freeze", *HANGS} & set(options.faults):
        raise UsageError(
            "with timeouts.on_expiry=warn, a freeze or a hang would last forever; leave that "
            "out, or give --faults=kill,preempt"
        )
    table = DrillTable(sys.stderr if given.json else sys.stdout, kinds)
    workers = count(request.workers.per_node, "worker")
    table.print_line(
        f"▶ drill of {request.run.name}: {workers}, {options.steps} steps, seed {options.seed}"
    )
    if line.script:
        notices.append(
            "the drill uses its own checkpoint folder; the script's own files are not moved"
        )
    for notice in notices:
        table.notice(notice)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_on_signal)
    results = Drill(command, request, options, table).run()
    table.verdict(results)
    if given.json:
        print(json.dumps(_redacted(dataclasses.asdict(results)), indent=2))
    return 0 if results.verdict == "passed" else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "elaunch drill",
        usage="%(prog)s [OPTIONS] [elaunch's usual arguments]",
        description="Run a job undisturbed, then once for each fault, and compare the final "
        "states. It exits 0 only if every fault was survived, bit for bit.",
    )
    add = parser.add_argument
    add("--steps", type=int, default=100, metavar="N", help="end each run after N steps (100)")
    add("--faults", metavar="LIST", help=f"some of {','.join(_FAULTS)} ({_USUAL_FAULTS})")
    add("--seed", type=int, default=0, metavar="N", help="picks the steps and the ranks (0)")
    add("--json", action="store_true", help="print the results for a program")
    return parser


def _faults(listed: str) -> list[FaultKind]:
    names = [name.strip() for name in listed.split(",")]
    for name in names:
        if name not in _FAULTS:
            hint = did_you_mean(name, _FAULTS)
            raise UsageError(f"--faults takes some of {','.join(_FAULTS)}, not {name!r}.{hint}")
    return [kind for kind in _FAULTS if kind in names]


def command_of(line: CommandLine) -> tuple[DrillCommand, list[str]]:
    """Return the command to drill, and notes on how it differs from the user's."""
    if line.sweeps:
        raise UsageError("a drill takes one run: leave out --multirun, and give one trial's values")
    if line.action != "run":
        raise UsageError(f"--{line.action} is not an option of a drill; give it to elaunch itself")
    flags = torchrun.translate(line.flags, line.overrides, os.environ)
    overrides = [*flags.overrides, *line.overrides]
    given = compose(overrides, line.config_dirs).settings
    if given.run.replay is not None:
        raise UsageError("a replay stores nothing, so it cannot be drilled; leave out run.replay")
    rest = [f"--config-dir={folder}" for folder in line.config_dirs] + _HOW_IT_RUNS[flags.runs]
    rest += ["--", *line.script] if line.script else []
    elsewhere = given.nodes.max > 1 or given.cluster.address
    notices = ["the drill runs on this node alone"] if elsewhere else []
    return DrillCommand(overrides, rest, has_log_dir=bool(given.logs.dir)), notices


def _redacted(value: object) -> object:
    if isinstance(value, dict):
        return {key: _redacted(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redact(encodable(value)) if isinstance(value, str) else value


def _exit_on_signal(number: int, _: object) -> NoReturn:
    raise SystemExit(128 + number)  # unwinding ends the run and removes the folder
