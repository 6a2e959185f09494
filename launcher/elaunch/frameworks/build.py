"""How an installed framework was built, and the devices that it finds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Build:
    version: str
    libraries: tuple[str, ...]  # each with its version
    cuda: int | None  # the major version that it was built for
    gpus: int = 0
    tpus: int = 0
    rocm: bool = False
