"""`elaunch [OPTIONS] [OVERRIDES] [SCRIPT [ARGUMENTS]]`."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import elaunch
from elaunch.cli.main import SUBCOMMANDS
from elaunch.errors import UsageError, did_you_mean

_OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w.-]*=.*|~[A-Za-z_][\w.]*(=.*)?", re.DOTALL)
_TORCHRUN_FLAGS = {"--nproc-per-node": "workers.per_node", "--max-restarts": "restart.max"}
_OPTIONS = ("--help", "--version", "--cfg", "--config-dir", *_TORCHRUN_FLAGS)


@dataclass
class CommandLine:
    action: str = "run"  # or help, version, cfg
    overrides: list[str] = field(default_factory=list)
    config_dirs: list[Path] = field(default_factory=list)
    script: list[str] = field(default_factory=list)


def parse(words: list[str]) -> CommandLine:
    """The first word that is no option and no override is the script. The rest is the script's."""
    line, rest = CommandLine(), list(words)
    while rest:
        word = rest.pop(0)
        option, equals, value = word.partition("=")
        if word in ("-h", "--help", "--version"):
            line.action = "version" if word == "--version" else "help"
        elif option in ("-c", "--cfg"):
            line.action = "cfg"
            if rest[:1] == ["job"]:  # as Hydra's own takes it
                del rest[0]
        elif option in ("-cd", "--config-dir"):
            if not (value or (rest and not equals)):
                raise UsageError("--config-dir needs a folder")
            line.config_dirs.append(Path(os.path.expanduser(value or rest.pop(0))))
        elif key := _TORCHRUN_FLAGS.get(option.replace("_", "-")):
            if not (value or (rest and not equals)):
                raise UsageError(f"{option} needs a number")
            line.overrides.append(f"{key}={value or rest.pop(0)}")
        elif word == "--":
            line.script, rest = rest, []
        elif word.startswith("-"):
            hint = (
                did_you_mean(option, _OPTIONS) or " Settings take the form key=value; see --help."
            )
            raise UsageError(f"there is no option {option}.{hint}")
        elif _OVERRIDE.fullmatch(word) and not os.path.isfile(word):
            line.overrides.append(word)
        else:
            line.script, rest = [word, *rest], []
    return line


def main(words: list[str]) -> int:
    line = parse(words)
    if line.action == "version":
        print(f"elaunch {elaunch.__version__}")
        return 0
    if line.action == "help":
        from elaunch.cli.help import help_text

        print(help_text(line.config_dirs, line.overrides))
        return 0
    if words[:1] == line.script[:1] != [] and not os.path.exists(words[0]):
        _refuse_misplaced_word(words[0], line)

    from elaunch.config.compose import compose, to_yaml
    from elaunch.text import redact

    config = compose(line.overrides, line.config_dirs)
    if line.action == "cfg":
        print(redact(to_yaml(config.settings)), end="")
        return 0

    from elaunch.cli.console import Console
    from elaunch.launcher.launch import launch
    from elaunch.launcher.replay import replay_of
    from elaunch.launcher.request import request_for

    request = request_for(config, words[: len(words) - len(line.script)], line.script)
    if request.replay is not None:
        request = replay_of(request)
    return launch(request, Console(request))


def _refuse_misplaced_word(word: str, line: CommandLine) -> None:
    from elaunch.config.recipes import available

    commands = [*SUBCOMMANDS, *(f"+recipe={name}" for name in available(line.config_dirs))]
    if not word.endswith(".py") and (hint := did_you_mean(word, commands)):
        raise UsageError(f"there is no script or command {word}.{hint}")
