"""A job's folder of step checkpoints: who may write to it, and how a step is committed."""

import re
import secrets
import socket
from dataclasses import dataclass

import msgspec

from elaunch.checkpoint import manifest
from elaunch.checkpoint.errors import DamagedCheckpoint, Superseded
from elaunch.checkpoint.manifest import Manifest
from elaunch.checkpoint.storage import Folder

FINISHED = "finished.json"
SET_ASIDE = "set-aside"

_GENERATIONS = "generations"
_STEP = re.compile(r"step-(\d{8}|[1-9]\d{8,17})", re.ASCII)
_CLAIM = re.compile(r"(\d{8})(?:-a(\d+))?\.json", re.ASCII)
_DATA_FILE = re.compile(r"g(\d+)-a(\d+)-s(\d+)-r\d+-\d+\.safetensors", re.ASCII)


class Finish(msgspec.Struct, frozen=True):
    """Marks the step at which a loop of `steps` steps was ended early, on purpose."""

    steps: int | None
    version: int = 1


@dataclass(frozen=True, order=True)
class Author:
    """One save of one attempt. It is in every data file's name, so no two saves share a file."""

    generation: int
    attempt: int
    save: int

    @property
    def prefix(self) -> str:
        return f"g{self.generation}-a{self.attempt}-s{self.save}"


def author_of(file_name: str) -> Author | None:
    match = _DATA_FILE.fullmatch(file_name)
    return Author(*map(int, match.groups())) if match else None


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(folder: Folder) -> int | None:
    match = _STEP.fullmatch(folder.name)
    return int(match[1]) if match else None


def is_series(folder: Folder) -> bool:
    return _GENERATIONS in folder.entries() or bool(committed_steps(folder))


def step_folders(root: Folder) -> list[int]:
    """The steps that have a folder, committed or not, oldest first."""
    return sorted(int(match[1]) for name in root.entries() if (match := _STEP.fullmatch(name)))


def committed_steps(root: Folder) -> list[int]:
    steps = step_folders(root)
    return [step for step in steps if (root / step_name(step)).size(manifest.NAME) is not None]


def newest_manifest(root: Folder) -> Manifest | None:
    """The newest manifest that can be read. Its data is not checked."""
    for step in reversed(committed_steps(root)):
        try:
            return manifest.read(root / step_name(step))
        except DamagedCheckpoint:
            continue
    return None


def claim_generation(root: Folder) -> int:
    """Become the folder's writer. Every earlier writer's next commit is refused."""
    claim = {"version": 1, "host": socket.gethostname(), "nonce": secrets.token_hex(8)}
    generation = max(_claims(root).values(), default=(0, 0))[0] + 1
    while not (root / _GENERATIONS).create(f"{generation:08d}.json", msgspec.json.encode(claim)):
        generation += 1
    return generation


def read_claim(root: Folder, generation: int) -> bytes | None:
    """No other folder has the same, so it shows whether two nodes see one folder."""
    claims, name = root / _GENERATIONS, f"{generation:08d}.json"
    return None if claims.size(name) is None else claims.read(name)


def write_ending(root: Folder, generation: int, ending: bytes) -> None:
    """For the nodes that were out of touch as the launch ended."""
    (root / _GENERATIONS).replace(f"{generation:08d}.end.json", ending)


def read_ending(root: Folder) -> bytes | None:
    """Of the newest generation."""
    generation = max(_claims(root).values(), default=(0, 0))[0]
    claims, name = root / _GENERATIONS, f"{generation:08d}.end.json"
    return None if claims.size(name) is None else claims.read(name)


def claim_attempt(root: Folder, generation: int, attempt: int) -> None:
    """Fence off the generation's earlier attempts, whose ranks may live on in a cut-off node."""
    claims = root / _GENERATIONS
    claims.replace(f"{generation:08d}-a{attempt}.json", b'{"version":1}')
    for name, claim in _claims(root).items():
        if "-" in name and claim < (generation, attempt):
            claims.remove(name)


def require_newest(root: Folder, generation: int, attempt: int) -> None:
    newest = max(_claims(root).values(), default=(0, 0))
    if newest[0] > generation:
        raise Superseded(
            f"a newer launcher has taken over {root}, so this one may store nothing more there; "
            "give each job its own checkpoint.url"
        )
    if newest > (generation, attempt):
        raise Superseded(f"attempt {newest[1]} has taken over {root} from attempt {attempt}")


def commit(root: Folder, author: Author, step: int, stored: Manifest) -> bool:
    """Make a step's files a checkpoint. False if the step has one already; that one stays."""
    require_newest(root, author.generation, author.attempt)
    return (root / step_name(step)).create(manifest.NAME, manifest.encode(stored))


def mark_finished(folder: Folder, steps: int | None) -> None:
    folder.replace(FINISHED, msgspec.json.encode(Finish(steps)))


def finish_of(folder: Folder) -> Finish | None:
    if folder.size(FINISHED) is None:
        return None
    try:
        return msgspec.json.decode(folder.read(FINISHED), type=Finish)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return Finish(None)  # its presence is the main fact


def set_aside_damaged(root: Folder, checkpoint: Folder) -> Folder:
    """Move a damaged checkpoint out of the way of a new one, and keep it for inspection."""
    taken, number = root.entries(), 1
    while (name := f"damaged-{checkpoint.name}-{number}") in taken:
        number += 1
    checkpoint.move(root / name)
    return root / name


def set_aside_all(root: Folder, generation: int) -> Folder:
    """Move every step out of the way of a new run. Nothing is deleted."""
    destination = root / SET_ASIDE / f"{generation:08d}"
    # Oldest first: if this is cut short, what remains still resumes from the right step.
    for step in step_folders(root):
        (root / step_name(step)).move(destination / step_name(step))
    return destination


def _claims(root: Folder) -> dict[str, tuple[int, int]]:
    """The generation and the attempt of each claim, by its file's name."""
    matches = filter(None, map(_CLAIM.fullmatch, (root / _GENERATIONS).entries()))
    return {match[0]: (int(match[1]), int(match[2] or 0)) for match in matches}
