"""Collects the paths at which a stored tree does not fit a live one, for one error message."""

from dataclasses import dataclass, field

from elaunch.checkpoint.errors import StateMismatch

_MAX_LISTED = 20


@dataclass
class Mismatches:
    """The paths at which the stored tree does not match the live one."""

    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    wrong_shape: list[str] = field(default_factory=list)  # Each path is followed by its problem.

    def require_none(self) -> None:
        lines = [
            *_section("missing from the checkpoint", self.missing),
            *_section("extra in the checkpoint", self.extra),
            *_section("misshapen", self.wrong_shape),
        ]
        if lines:
            title = "the stored state does not fit; nothing was changed"
            raise StateMismatch("\n".join([title, *lines]))


def _section(title: str, paths: list[str]) -> list[str]:
    if not paths:
        return []
    lines = [f"  {title}:", *(f"    {path}" for path in paths[:_MAX_LISTED])]
    if len(paths) > _MAX_LISTED:
        lines.append(f"    and {len(paths) - _MAX_LISTED} more")
    return lines
