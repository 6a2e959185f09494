"""`elaunch report RUN_DIR [--output FILE]`."""

import argparse
import os
import uuid
from pathlib import Path

from elaunch.protocol.errors import UsageError
from elaunch.protocol.text import printable
from elaunch.report import source
from elaunch.report.page import document

_NAME = "report.html"


def main(words: list[str]) -> int:
    about = "Write what happened in a run as one HTML file, which works offline."
    parser = argparse.ArgumentParser("elaunch report", description=about)
    parser.add_argument("place", metavar="RUN_DIR", help=source.HELP)
    where = f"by default {_NAME} in the run folder, or for a URL in the working directory"
    parser.add_argument("--output", type=Path, metavar="FILE", help=where)
    arguments = parser.parse_args(words)
    with source.opened(arguments.place, history=True) as run:
        try:
            page = document.render(run.folder, run.status(), run.place)
        except OSError as error:
            raise UsageError(f"cannot read the run in {run.place}: {error.strerror}") from None
        path = arguments.output or (Path(_NAME) if run.is_mirror else run.folder / _NAME)
    try:
        _write(path, page.encode())
    except OSError as error:
        fix = "name a file that you can write with --output FILE"
        raise UsageError(f"cannot write {path}: {error.strerror}; {fix}") from None
    print(printable(str(path)))
    return 0


def _write(path: Path, page: bytes) -> None:
    """Write atomically, so that no browser sees half a page and a failure keeps the old one."""
    if path.exists() and not path.is_file():  # never replace a pipe or a device
        path.write_bytes(page)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".report-{uuid.uuid4().hex}")
    try:
        draft.write_bytes(page)
        draft.replace(target)
    except BaseException:
        if os.path.lexists(draft):
            draft.unlink()
        raise
