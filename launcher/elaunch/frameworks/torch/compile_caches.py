"""Making torch's compile caches safe from a kill."""

import functools
import os
from pathlib import Path
from typing import Any


def mend_inductor(builders: Any) -> None:
    """A library or a precompiled header is built under another name, and then moved into place."""
    builder = builders.CppBuilder
    build = builder.build

    @functools.wraps(build)
    def build_aside(self: Any) -> None:
        target, output = self.get_target_file_path(), getattr(self, "_output", "")
        if not os.path.isabs(target) or not output.endswith(target):
            build(self)
            return
        draft = f"{target}.draft"  # torch holds the entry's lock
        self._output = f"{output}.draft"
        try:
            build(self)
        finally:
            self._output = output
        Path(draft).replace(target)

    builder.build = build_aside
