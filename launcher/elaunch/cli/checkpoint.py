"""`elaunch checkpoint list|verify|export|import`."""

import argparse
import datetime
import json
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from elaunch.checkpoint import export, foreign, loading, reader, tree_nodes
from elaunch.checkpoint.errors import CheckpointError, DamagedCheckpoint, NewerFormat, StorageError
from elaunch.checkpoint.manifest import Manifest
from elaunch.checkpoint.storage import Folder, open_folder
from elaunch.cli.main import print_error
from elaunch.convert import sources
from elaunch.convert.exporting import export_folder
from elaunch.convert.importing import import_checkpoint
from elaunch.convert.keys import KeyEdits
from elaunch.journal import locating
from elaunch.journal.wording import metrics_line
from elaunch.protocol.errors import UsageError
from elaunch.protocol.text import count, encodable, format_size, parse_size, printable

_SHARD_SIZE = "5GB"


def main(words: list[str]) -> int:
    arguments = _parser().parse_args(words)
    try:
        if arguments.command == "import":
            return _import(arguments)
        folder = open_folder(locating.checkpoint_url(arguments.url))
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
    parser = argparse.ArgumentParser(
        "elaunch checkpoint", description="Look into checkpoints, and convert them."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, about in {
        "list": "show each checkpoint's step, size, time and metrics",
        "verify": "check every byte against its checksum; exit 1 if any checkpoint is damaged",
        "export": "write the newest good checkpoint as safetensors, DCP or Orbax",
    }.items():
        command = commands.add_parser(name, help=about, description=about)
        command.add_argument("url", metavar="URL", help="a checkpoint, a folder of them, or a run")
        if name == "export":
            _add_export_options(command)
        else:
            command.add_argument("--json", action="store_true", help="print JSON, for programs")
    about = "convert safetensors, a Hugging Face model, a torch.save file, DCP or Orbax"
    pickles = "torch.save files and DCP are pickles. No other command unpickles anything."
    _add_import_options(
        commands.add_parser("import", help=about, description=about, epilog=pickles)
    )
    return parser


def _add_export_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("output", metavar="OUTPUT", help="the local file or folder to write")
    add("--subtree", default="", metavar="PATH", help="such as model")
    add(
        "--format",
        default="safetensors",
        choices=["safetensors", "sharded-safetensors", "dcp", "orbax"],
        help="safetensors, the default, is one file; the others are folders",
    )
    add("--shard-size", metavar="SIZE", help=f"for sharded-safetensors (default {_SHARD_SIZE})")
    add("--force", action="store_true", help="replace an earlier export")


def _add_import_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("source", metavar="SOURCE", help="a local file or folder")
    add("url", metavar="URL", help="the folder for the new checkpoint")
    add("--subtree", default="", metavar="KEY", help="store everything under KEY, such as model")
    add("--select", default="", metavar="PATH", help="take only this part, such as state_dict")
    add(
        "--drop",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out the keys that match, such as '*.attn.bias'; may be repeated",
    )
    add("--strip-prefix", default="", metavar="TEXT", help="remove TEXT from the start of keys")
    add("--add-prefix", default="", metavar="TEXT", help="put TEXT before each key")
    add("--nest", action="store_true", help="split keys at dots into nested dicts, as JAX uses")
    add("--keep-names", action="store_true", help="keep module. and _orig_mod. in keys")
    add("--trust", action="store_true", help="unpickle any object, which can run code in SOURCE")
    add("--force", action="store_true", help="replace an earlier import or save at URL")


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
        raise UsageError(f"there is no checkpoint at {folder}{foreign.advice(folder)}")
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
    keys = _first_few(row["keys"])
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


def _import(arguments: argparse.Namespace) -> int:
    source = sources.locate(arguments.source)
    edits = KeyEdits(**{field.name: getattr(arguments, field.name) for field in fields(KeyEdits)})
    import_checkpoint(
        source, arguments.url, edits, print_error, trust=arguments.trust, force=arguments.force
    )
    if model := foreign.model_of_shard(source.location):
        print_error(f"this is only one shard; to get the whole model, import its folder, {model}")
    folder = open_folder(arguments.url)
    stored = reader.open_checkpoint(folder)
    content = f"{count(len(stored.arrays), 'array')}, {format_size(stored.size)}"
    _print(f"{folder}: {content}, from {source.location}, {source.format.value}")
    names = [key for key, _ in tree_nodes.children(loading.subtree(stored.tree, edits.subtree))]
    if names:
        _print(f"  {edits.subtree or 'it'} holds {_first_few(names)}")
    return 0


def _export(folder: Folder, arguments: argparse.Namespace) -> int:
    output = Path(arguments.output).expanduser()
    if "://" in arguments.output:
        raise UsageError("export writes a local file; upload it afterwards")
    if arguments.shard_size and arguments.format != "sharded-safetensors":
        raise UsageError("--shard-size needs --format sharded-safetensors")
    if arguments.format == "safetensors":
        if output.is_dir() or arguments.output.endswith("/"):
            output /= export.SINGLE_FILE
        _require_force(export.replaced_by(output), arguments.force)
        loaded = export.export(folder, arguments.subtree, output)
        if output.suffix != ".safetensors":
            print_error(
                f"{output} is a safetensors file; only --format chooses the format, not the name"
            )
    elif arguments.format == "sharded-safetensors":
        if output.is_file():
            raise UsageError(f"{output} is a file, and --format {arguments.format} writes a folder")
        _require_force(export.weight_files(output), arguments.force)
        loaded = export.export_shards(folder, arguments.subtree, output, _shard_size(arguments))
    else:
        loaded = export_folder(folder, arguments.subtree, output, arguments.format, arguments.force)
    for passed_over, reason in loaded.damaged:
        print_error(f"passed over {passed_over}, which is damaged: {reason}")
    result = loaded.result
    if result.left_out:
        shown = ", ".join(result.left_out[:5])
        print_error(f"left out {count(len(result.left_out), 'plain value')}, such as {shown}")
    content = f"{count(result.tensors, 'tensor')}, {format_size(result.size)}"
    _print(f"{output}: {content}, from {loaded.folder}")
    return 0


def _require_force(existing: list[Path], force: bool) -> None:
    if existing and not force:
        raise UsageError(f"{existing[0]} exists; choose another name, or replace it with --force")


def _shard_size(arguments: argparse.Namespace) -> int:
    try:
        return parse_size(arguments.shard_size or _SHARD_SIZE)
    except ValueError as error:
        raise UsageError(f"--shard-size: {error}") from None


def _first_few(keys: list[str]) -> str:
    return ", ".join(keys[:6]) + (", …" if len(keys) > 6 else "")


def _print(text: str) -> None:
    print(printable(encodable(text)))
