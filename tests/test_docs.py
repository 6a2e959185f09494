"""The docs' examples run, and the package keeps the shape that they describe."""

import ast
import re

import pytest

import elaunch
from harness import ROOT

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/your-loop.md").read_text(), re.S)
LOOPS = ["steps", "epochs", "streaming", "early stopping", "jax"]
LAYERS = [
    "adapters",
    "cli",
    "drill",
    "doctor",
    "deploy",
    "launcher",
    "outlets",
    "report",
    "supervisor",
    "agent",
    "worker",
    "checkpoint",
    "config",
]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in ("steps", "jax"))) for n in LOOPS]
)
def test_a_loop_from_the_manual_runs(launcher, name):
    (launcher.folder / "train.py").write_text(dict(zip(LOOPS, EXAMPLES, strict=True))[name])
    status = launcher.start("--nproc-per-node=2", "train.py").finish().status()
    assert (status["good_step"], status["incidents"]) == (status["step"], [])
    assert status["step"] in (range(80, 200, 20) if name == "early stopping" else [200])
    assert status["metrics"]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_downwards():
    package = ROOT / "launcher/elaunch"
    for depth, layer in enumerate([*LAYERS, None]):
        files = list((package / layer).rglob("*.py") if layer else package.glob("[!_]*.py"))
        above = tuple(f"elaunch.{name}." for name in LAYERS[:depth])
        assert files
        assert [(f, name) for f in files for name in imports_of(f) if name.startswith(above)] == []


def test_recipes_use_only_the_public_api():
    used = {name for file in (ROOT / "recipes").rglob("*.py") for name in imports_of(file)}
    ours = {name.removeprefix("elaunch.") for name in used if name.startswith("elaunch.")}
    ours = {name for name in ours if not name.startswith("recipes.common.")}
    assert ours
    assert ours <= set(elaunch.__all__)


def anchors_of(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_is_in_the_readme():
    readme, pages, broken = ROOT / "README.md", list((ROOT / "docs").glob("*.md")), []
    for page in [readme, *pages]:
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text()] == []
