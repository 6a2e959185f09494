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
# Under torchrun the ranks share one pipe, and print() would write the last newline separately.
sys.stdout.write(f"apple {RANK}\npear {RANK}\n")
sys.stderr.write(f"plum {RANK}\n")
