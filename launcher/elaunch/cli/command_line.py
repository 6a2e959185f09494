"""Telling options, torchrun's flags, overrides and the script apart."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from elaunch.cli import torchrun
from elaunch.protocol.errors import UsageError, did_you_mean

_OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w.-]*=.*|~[A-Za-z_][\w.]*(=.*)?", re.DOTALL)
_OPTIONS = ("--help", "--version", "--cfg", "--config-dir", "--multirun")


@dataclass
class CommandLine:
    action: str = "run"  # or help, version, cfg
    sweeps: bool = False
    overrides: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # all else before the script, as typed
    flags: dict[torchrun.Flag, torchrun.FlagValue] = field(default_factory=dict)
    config_dirs: list[Path] = field(default_factory=list)
    script: list[str] = field(default_factory=list)


def parse(words: list[str]) -> CommandLine:
    """The first word that is no option and no override is the script. The rest is the script's."""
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
    """A subcommand's `options` (true if one takes a value) before the script, and all else."""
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
    elif found := torchrun.take(word, rest):
        line.flags[found[0]] = found[1]
    else:
        hint = did_you_mean(option, [*_OPTIONS, *torchrun.NAMES, *others])
        hint = hint or " Settings take the form key=value; see --help."
        raise UsageError(f"there is no option {option}.{hint}")
