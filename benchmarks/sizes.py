"""Each benchmark's size. With BENCHMARK_SIZE=tiny it only shows that it still runs."""

import os
from typing import TypeVar

T = TypeVar("T")


def sized(full: T, *, tiny: T) -> T:
    return tiny if os.environ.get("BENCHMARK_SIZE") == "tiny" else full
