"""`elaunch [OPTIONS] [OVERRIDES] [SCRIPT [ARGUMENTS]]`."""

import dataclasses
import os
from typing import TYPE_CHECKING

import elaunch
from elaunch.cli import torchrun
from elaunch.cli.command_line import CommandLine, parse
from elaunch.cli.main import SUBCOMMANDS
from elaunch.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from elaunch.launcher.request import Request
    from elaunch.launcher.station import Outcome


def main(words: list[str]) -> int:
    line = parse(words)
    if line.action == "version":
        print(f"elaunch {elaunch.__version__}")
        return 0
    if line.action == "help":
        from elaunch.cli.help import help_text

        print(help_text(line.config_dirs, line.overrides))
        return 0
    flags = torchrun.translate(line.flags, line.overrides, os.environ)
    if flags.runs == "script" and words[:1] == line.script[:1] != []:
        _refuse_misplaced_word(words[0], line)
    if flags.runs == "module" and not line.script:
        raise UsageError("-m runs a module, as in torchrun; for a sweep, spell out --multirun")
    if line.action == "run" and (line.script[1:] == ["-h"] or line.script[1:][-1:] == ["--help"]):
        from elaunch.launcher import targets

        targets.run_alone(targets.target_of(None, line.script, flags.runs))
    if line.sweeps:
        from elaunch.cli.sweep import sweep

        return sweep(line)
    if line.action == "cfg":
        print(settings_of(line), end="")
        return 0
    return carry_out(request_of(line)).ended.exit_code


def settings_of(line: CommandLine) -> str:
    from elaunch.config.compose import compose, to_yaml
    from elaunch.redaction import redact

    flags = torchrun.translate(line.flags, line.overrides, os.environ)
    return redact(to_yaml(compose([*flags.overrides, *line.overrides], line.config_dirs).settings))


def request_of(line: CommandLine) -> "Request":
    from elaunch.config.compose import compose
    from elaunch.launcher.replay import replay_of
    from elaunch.launcher.request import request_for

    flags = torchrun.translate(line.flags, line.overrides, os.environ)
    config = compose([*flags.overrides, *line.overrides], line.config_dirs)
    request = request_for(config, [*line.overrides, *line.options], line.script, flags.runs)
    request = dataclasses.replace(request, notices=[*flags.notices, *request.notices])
    return request if request.replay is None else replay_of(request)


def carry_out(request: "Request") -> "Outcome":
    from elaunch.cli.console import Console
    from elaunch.launcher.launch import launch

    return launch(request, Console(request))


def _refuse_misplaced_word(word: str, line: CommandLine) -> None:
    if os.path.exists(word) or word.endswith(".py"):
        return
    from elaunch.config.recipes import available

    commands = [*SUBCOMMANDS, *(f"+recipe={name}" for name in available(line.config_dirs))]
    if hint := did_you_mean(word, commands):
        raise UsageError(f"there is no script or command {word}.{hint}")
