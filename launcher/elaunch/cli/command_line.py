"""Splits the command line into options, torchrun's flags, overrides and the script."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from elaunch.cli import torchrun
from elaunch.protocol.errors import UsageError, did_you_mean

_OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w.-]*=.*|~[A-Za-z_][\w.]*(=.*)?", re.DOTALL)
_OPTIONS = ("--help", "--help-settings", "--version", "--cfg", "--config-dir", "--multirun")


@dataclass
class CommandLine:
    action: str = "run"  # or help, help-settings, version, cfg
    sweeps: bool = False
    overrides: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # the options before the script, as typed
    flags: dict[torchrun.Flag, torchrun.FlagValue] = field(default_factory=dict)
    config_dirs: list[Path] = field(default_factory=list)
    script: list[str] = field(default_factory=list)


def parse(words: list[str]) -> CommandLine:
    """The script is the first word that is not an option or override. Its arguments follow."""
    line, rest = CommandLine(), list(words)
    while rest:
        position, word = len(words) - len(rest), rest.pop(0)
        if word == "--multirun":
            line.sweeps = True
        elif word == "--":
            line.script, rest = rest, []
            line.options.append(word)
        elif word.startswith("-"):
            _take_option(line, word, rest)
            line.options += words[position : len(words) - len(rest)]
        elif _is_override(word):
            line.overrides.append(word)
        else:
            line.script, rest = [word, *rest], []
    return line


def take_out(words: list[str], options: Mapping[str, bool]) -> tuple[list[str], list[str]]:
    """Split a subcommand's own `options` (true if one takes a value) from the other words."""
    taken: list[str] = []
    kept: list[str] = []
    rest = list(words)
    while rest and rest[0] != "--" and (rest[0].startswith("-") or _is_override(rest[0])):
        position, word = len(words) - len(rest), rest.pop(0)
        option, equals, _ = word.partition("=")
        if option in options:
            del rest[: options[option] and not equals]
        elif word.startswith("-") and word != "--multirun":
            _take_option(CommandLine(), word, rest, options)
        (taken if option in options else kept).extend(words[position : len(words) - len(rest)])
    return taken, kept + rest


def _is_override(word: str) -> bool:
    return bool(_OVERRIDE.fullmatch(word)) and not os.path.isfile(word)


def _take_option(line: CommandLine, word: str, rest: list[str], others: Iterable[str] = ()) -> None:
    option, equals, value = word.partition("=")
    if word in ("-h", "--help", "--help-settings", "--version"):
        line.action = "help" if word == "-h" else word.removeprefix("--")
    elif option in ("-c", "--cfg"):
        line.action = "cfg"
        if rest[:1] == ["job"]:  # Hydra's spelling is `--cfg job`
            del rest[0]
    elif option in ("-cd", "--config-dir"):
        if not (value or (rest and not equals)):
            raise UsageError("--config-dir needs a folder")
        line.config_dirs.append(Path(os.path.expanduser(value or rest.pop(0))))
    elif found := torchrun.take(word, rest):
        line.flags[found[0]] = found[1]
    else:
        hint = did_you_mean(option, [*_OPTIONS, *torchrun.NAMES, *others])
        hint = hint or " Settings take the form key=value; see --help-settings."
        raise UsageError(f"there is no option {option}.{hint}")
