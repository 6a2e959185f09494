"""The parts of LibriSpeech that can be downloaded by name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Archive:
    """One split, published as <mirror>/<resource>/<split>.tar.gz."""

    resource: int
    split: str
    size: int
    md5: str


@dataclass(frozen=True)
class NamedSet:
    train: Archive
    held_out: Archive


NAMED_SETS = {
    "mini": NamedSet(
        train=Archive(31, "train-clean-5", 332_954_390, "5df7d4e78065366204ca6845bb08f490"),
        held_out=Archive(31, "dev-clean-2", 126_046_265, "6d7ab67ac6a1d2c993d050e16d61080d"),
    ),
    "train-clean-100": NamedSet(
        train=Archive(12, "train-clean-100", 6_387_309_499, "2a93770f6d5c6c964bc36631d331a522"),
        held_out=Archive(12, "dev-clean", 337_926_286, "42e2234ba48799c1f50f24a7926300a1"),
    ),
}
