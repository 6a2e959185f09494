"""Notes all that a script can see of its launcher, and writes a line to each stream."""

import os
import sys

from script import RANK, note

note(
    "saw",
    env=dict(os.environ),
    argv=sys.argv,
    cwd=os.getcwd(),
    path=sys.path[0],
    main=(__name__, __package__, __file__),
    unbuffered=sys.stdout.write_through,
)
print(f"apple {RANK}\npear {RANK}")
print(f"plum {RANK}", file=sys.stderr)
