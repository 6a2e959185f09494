"""`elaunch checkpoint list|verify|export URL`."""

import argparse
import datetime
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from elaunch.checkpoint import loading, reader, tree_nodes
from elaunch.checkpoint.errors import CheckpointError, DamagedCheckpoint, NewerFormat, StorageError
from elaunch.checkpoint.export import export
from elaunch.checkpoint.manifest import Manifest
from elaunch.checkpoint.storage import Folder, open_folder
from elaunch.cli.main import print_error
from elaunch.journal import jsonl, status
from elaunch.journal.wording import metrics_line
from elaunch.protocol.errors import UsageError
from elaunch.protocol.text import count, encodable, format_size, printable


def main(words: list[str]) -> int:
    arguments = _parser().parse_args(words)
    try:
        folder = open_folder(_checkpoint_url(arguments.url))
        if arguments.command == "export":
            return _export(folder, arguments)
        check = reader.verify if arguments.command == "verify" else reader.open_checkpoint
        rows = _check_each(folder, check)
    except (DamagedCheckpoint, StorageError) as error:
        print_error(str(error))
        return 1
    except CheckpointError as error:
        raise UsageError(str(error)) from None
    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        _print("\n".join(map(_verify_line if arguments.command == "verify" else _list_line, rows)))
    return int(arguments.command == "verify" and any(row["problem"] for row in rows))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("elaunch checkpoint", description="Look into checkpoints.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, about in {
        "list": "show each checkpoint's step, size, time and metrics",
        "verify": "check every byte against its checksum; exit 1 if any checkpoint is damaged",
        "export": "write arrays of the newest good checkpoint as one safetensors file",
    }.items():
        command = commands.add_parser(name, help=about, description=about)
        command.add_argument("url", metavar="URL", help="a checkpoint, a folder of them, or a run")
        if name == "export":
            command.add_argument("output", metavar="FILE", help="the file to write")
            command.add_argument("--subtree", default="", metavar="PATH", help="such as model")
            command.add_argument("--force", action="store_true", help="replace FILE if it exists")
        else:
            command.add_argument("--json", action="store_true", help="print JSON, for programs")
    return parser


def _checkpoint_url(given: str) -> str:
    """Resolve a run folder to its checkpoints, and a manifest to its folder."""
    given = given.removesuffix("/manifest.json")
    if not jsonl.segments(Path(given)):
        return given
    if (Path(given) / "checkpoints").is_dir():  # the run may have been moved since
        return str(Path(given) / "checkpoints")
    launch = status.read(Path(given)).launch
    return launch.checkpoint_url if launch else given


def _check_each(folder: Folder, check: Callable[[Folder], Manifest]) -> list[dict[str, Any]]:
    rows = []
    for name in reversed(loading.candidates(folder)):
        candidate = folder / name if name else folder
        row: dict[str, Any] = {"name": candidate.name, "url": candidate.url, "problem": None}
        try:
            row |= _describe(check(candidate))
        except (DamagedCheckpoint, NewerFormat) as error:
            if not loading.candidates(candidate):
                continue  # pruned by a running job while we read it
            row["problem"] = str(error)
        rows.append(row)
    if not rows:
        raise UsageError(f"there is no checkpoint at {folder}")
    return rows


def _describe(stored: Manifest) -> dict[str, Any]:
    return {
        "step": stored.step,
        "size": stored.size,
        "created": stored.created,
        "world_size": stored.origin.world_size if stored.origin else None,
        "metrics": stored.origin.metrics if stored.origin else {},
        "keys": [key for key, _ in tree_nodes.children(stored.tree)],
    }


def _list_line(row: dict[str, Any]) -> str:
    if row["problem"]:
        return _verify_line(row)
    created = datetime.datetime.fromtimestamp(row["created"]).strftime("%Y-%m-%d %H:%M:%S")
    keys = ", ".join(row["keys"][:6]) + (", …" if len(row["keys"]) > 6 else "")
    columns = [
        row["name"],
        f"{format_size(row['size']):>10}",
        created,
        metrics_line(row["metrics"]),
    ]
    return "  ".join(filter(None, [*columns, keys and f"[{keys}]"]))


def _verify_line(row: dict[str, Any]) -> str:
    if row["problem"]:
        return f"{row['name']}  ✗ {row['problem']}"
    return f"{row['name']}  ✓ {format_size(row['size'])} intact"


def _export(folder: Folder, arguments: argparse.Namespace) -> int:
    output = Path(arguments.output).expanduser()
    if "://" in arguments.output:
        raise UsageError("export writes a local file; upload it afterwards")
    if output.is_dir() or arguments.output.endswith("/"):
        output /= "model.safetensors"
    if output.exists() and not arguments.force:
        raise UsageError(f"{output} exists; choose another name, or replace it with --force")
    loaded = export(folder, arguments.subtree, output)
    for passed_over, reason in loaded.damaged:
        print_error(f"passed over {passed_over}, which is damaged: {reason}")
    result = loaded.result
    if result.left_out:
        shown = ", ".join(result.left_out[:5])
        print_error(f"left out {count(len(result.left_out), 'plain value')}, such as {shown}")
    content = f"{count(result.tensors, 'tensor')}, {format_size(result.size)}"
    _print(f"{output}: {content}, from {loaded.folder}")
    return 0


def _print(text: str) -> None:
    print(printable(encodable(text)))
