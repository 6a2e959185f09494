"""The docs' examples run, and their links lead somewhere."""

import re

import pytest

from harness import ROOT

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/your-loop.md").read_text(), re.S)
LOOPS = ["steps", "epochs", "streaming", "early stopping", "jax"]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in ("steps", "jax"))) for n in LOOPS]
)
def test_a_loop_from_the_manual_runs(launcher, name):
    (launcher.folder / "train.py").write_text(dict(zip(LOOPS, EXAMPLES, strict=True))[name])
    status = launcher.start("--nproc-per-node=2", "train.py").finish().status()
    assert (status["good_step"], status["incidents"]) == (status["step"], [])
    assert status["step"] in (range(80, 200, 20) if name == "early stopping" else [200])
    assert status["metrics"]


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
