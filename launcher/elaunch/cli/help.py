"""`elaunch --help`, which fits a screen, and `elaunch --help-settings`, which lists the rest."""

import textwrap
from pathlib import Path

from elaunch.cli import torchrun
from elaunch.config import recipes, settings
from elaunch.protocol.text import printable

_WIDTH = 80
_SUMMARY = """\
elaunch runs a PyTorch or JAX job, and restarts it from the last good step.

  elaunch +recipe=NAME [KEY=VALUE ...]
  elaunch [torchrun's flags] [KEY=VALUE ...] SCRIPT [ARGUMENT ...]
  In place of SCRIPT, you can give -m MODULE or --no-python PROGRAM.

Commands (each has its own --help):
  status, why, logs, stacks, report    Show what is happening in a run.
  list, save, stop, restart, rewind    List the runs, or steer one.
  checkpoint                           List, verify or convert checkpoints.
  doctor, drill                        Check this node, or rehearse faults.
  k8s, slurm                           Print a manifest or an sbatch script.

Options:
  --help-settings    List every setting, recipe and torchrun flag.
  --cfg              Print the composed settings, and exit.
  --config-dir DIR   Also look for recipes in DIR/recipe/.
  --multirun         Run each combination of values, as in recipe.seed=1,2,3.
  --version          Print the version.
  -h, --help         Print this. With +recipe=NAME, also print its settings.
"""

_EXIT_CODES = "Exit codes: 0 finished, 1 gave up, 2 bad usage, 75 preempted, 130 Ctrl-C."


def summary_text(config_dirs: list[Path], overrides: list[str]) -> str:
    names = _wrap(", ".join(recipes.available(config_dirs)), "Recipes: ", "  ")
    lines = [_SUMMARY, names, _EXIT_CODES, *_recipe_files(config_dirs, overrides)]
    return printable("\n".join(lines))


def settings_text(config_dirs: list[Path], overrides: list[str]) -> str:
    lines = ["Settings, as KEY=VALUE, with their defaults:"]
    for key, field in settings.fields():
        default = settings.default_of(field)
        lines.append(f"  {key}" if default is None else f"  {key}={default}")
        meaning = f"{field.metadata['meaning']} Takes {field.metadata['takes']}."
        lines.append(_wrap(meaning, " " * 6, " " * 6))
    lines += ["", "torchrun's flags, which also work as PET_* variables:"]
    lines += [_wrap(" ".join(torchrun.NAMES), "  ", "  "), "", "Recipes, as +recipe=NAME:"]
    for name, file in recipes.available(config_dirs).items():
        comments = [line for line in _read(file).splitlines()[:2] if line.startswith("#")]
        about = next((line for line in comments if "@package" not in line), "").lstrip("# ")
        lines.append(f"  {name:16}  {about}".rstrip())
    return printable("\n".join([*lines, *_recipe_files(config_dirs, overrides)]))


def _recipe_files(config_dirs: list[Path], overrides: list[str]) -> list[str]:
    lines = []
    for word in overrides:
        key, _, name = word.lstrip("+").partition("=")
        if key == "recipe":
            lines += ["", f"Settings of {name}, as recipe.KEY=VALUE:"]
            lines.append(textwrap.indent(_read(recipes.find(name, config_dirs)).rstrip(), "  "))
    return lines


def _wrap(text: str, first: str, rest: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def _read(file: Path) -> str:
    return file.read_text("utf-8-sig", errors="replace")
