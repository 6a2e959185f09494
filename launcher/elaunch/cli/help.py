"""`elaunch --help`, written from the typed settings and the recipes' own files."""

import textwrap
from pathlib import Path

from elaunch.cli import torchrun
from elaunch.config import recipes, settings
from elaunch.protocol.text import printable

_USAGE = """\
elaunch starts a PyTorch or JAX job, and restarts it from the last good step when a rank fails.

Usage:
  elaunch +recipe=NAME [KEY=VALUE ...]
  elaunch [KEY=VALUE ...] SCRIPT [ARGUMENT ...]
  elaunch [TORCHRUN'S FLAGS] [KEY=VALUE ...] [-m MODULE | --no-python PROGRAM] [ARGUMENT ...]
  elaunch drill [--steps N] [--faults LIST] <the usual arguments>
  elaunch doctor [KEY=VALUE ...] [--json]
  elaunch status RUN_DIR|URL [--json] [--watch]
  elaunch why RUN_DIR|URL [--attempt N] [--full]
  elaunch report RUN_DIR|URL [--output FILE]
  elaunch logs RUN_DIR [--rank N] [--attempt N] [--follow]
  elaunch stacks RUN_DIR [--native]
  elaunch checkpoint list|verify|export URL
  elaunch k8s --image IMAGE [OPTION ...] <the usual arguments>
  elaunch slurm [OPTION ...] <the usual arguments>

Options:
  --config-dir DIR  Also look for recipes in DIR/recipe/.
  --cfg             Print the composed settings, a recipe's too, and exit.
  --multirun        Run each combination of overrides such as recipe.seed=1,2,3.
  --version         Print the version and exit.
  -h, --help        Print this and exit. With +recipe=NAME, also that recipe's file."""

_EXIT_CODES = "Exit codes: 0 finished, 1 gave up, 2 bad usage, 75 preempted, 130 Ctrl-C."


def help_text(config_dirs: list[Path], overrides: list[str]) -> str:
    flags = textwrap.fill(
        " ".join(torchrun.NAMES),
        100,
        initial_indent="  ",
        subsequent_indent="  ",
        break_on_hyphens=False,
    )
    lines = [_USAGE, "", "torchrun's flags, also as PET_* variables:", flags, "", "Recipes:"]
    for name, file in recipes.available(config_dirs).items():
        comments = [line for line in _text(file).splitlines()[:2] if line.startswith("#")]
        about = next((line for line in comments if "@package" not in line), "")
        lines.append(f"  {name:16}  {about.lstrip('# ')}".rstrip())
    lines += ["", "Settings:"]
    for key, field in settings.fields():
        default = settings.default_of(field)
        head = f"  {key}" if default is None else f"  {key}={default}"
        text = f"{field.metadata['meaning']} Takes {field.metadata['takes']}."
        lines.append(
            textwrap.fill(text, 100, initial_indent=f"{head:29} ", subsequent_indent=" " * 30)
        )
    for word in overrides:
        key, _, name = word.lstrip("+").partition("=")
        if key == "recipe":
            lines += ["", f"Settings of {name}, as recipe.KEY=VALUE:"]
            lines.append(textwrap.indent(_text(recipes.find(name, config_dirs)).rstrip(), "  "))
    return printable("\n".join([*lines, "", _EXIT_CODES]))


def _text(file: Path) -> str:
    return file.read_text("utf-8-sig", errors="replace")
