"""Runs its arguments as the cells of a notebook, whose source exists only in memory."""

import linecache
import os
import sys

for _number, _cell in enumerate(sys.argv[1:]):
    _name = f"/tmp/kernel_{os.getpid()}/{_number}.py"
    linecache.cache[_name] = len(_cell), None, _cell.splitlines(keepends=True), _name
    exec(compile(_cell, _name, "exec"))
