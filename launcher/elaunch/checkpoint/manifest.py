"""The schema of `manifest.json`, its dtypes, and the validator that accounts for every byte."""

import math
import re
from typing import Annotated, Any, Literal

import msgspec
import xxhash
from msgspec import Meta, Struct

from elaunch.checkpoint import boxes, tree_nodes
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.errors import DamagedCheckpoint, NewerFormat, NoCheckpoint
from elaunch.checkpoint.storage import Folder
from elaunch.checkpoint.tree_nodes import Node
from elaunch.protocol.text import format_size

NAME = "manifest.json"
FORMAT = "elaunch-checkpoint"
VERSION = 2
CHUNK_BYTES = 4 << 20
MAX_BYTES = 256 << 20
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
MAX_AXES = 32

Count = Annotated[int, Meta(ge=0, le=2**62)]
Kind = Literal["numpy", "torch", "jax"]

_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,200}\.safetensors")
_CHECKSUM_FIELD = re.compile(rb',"checksum":"([0-9a-f]{16})"}\s*\Z')
# name: (bytes per element, safetensors' name for it if it has one)
_DTYPES: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    **{f"int{8 * size}": (size, f"I{8 * size}") for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": (size, f"U{8 * size}") for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": (size, f"F{8 * size}") for size in (2, 4, 8)},
    "bfloat16": (2, "BF16"),
    "complex32": (4, None),
    "complex64": (8, "C64"),
    "complex128": (16, None),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float8_e8m0fnu": (1, "F8_E8M0"),
    **dict.fromkeys(
        ("float8_e3m4", "float8_e4m3", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz"),
        (1, None),
    ),
    **dict.fromkeys(("float4_e2m1fn", "float4_e2m1fn_x2", "int4", "uint4"), (1, None)),
}

# The types that only NumPy has keep NumPy's spelling: big-endian numbers, strings and times.
_NUMPY_ONLY = re.compile(
    r">[iuf](?P<real>[248])|>c(?P<complex>8|16)"
    r"|\|S(?P<bytes>[1-9]\d{0,5})|[<>]U(?P<chars>[1-9]\d{0,5})"
    r"|[<>][Mm](?P<time>8)(\[([YMWDhms]|[munp]s)\])?",
    re.ASCII,
)


class ArrayInfo(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    dtype: str
    shape: tuple[Count, ...]
    prng: str | None = None  # A JAX key's implementation. dtype and shape describe the key's data.
    weak: bool = False  # JAX's weak type, which affects type promotion.

    def __str__(self) -> str:
        return f"{'key data ' if self.prng else ''}{self.dtype}{list(self.shape)}"

    @property
    def item_size(self) -> int:
        return item_size(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * item_size(self.dtype)


class Shard(Struct, frozen=True):
    """One box of an array, which is stored in C order at `offset` in `file`."""

    box: Box
    file: str
    offset: Count
    checksums: list[str]


class DataFile(Struct, frozen=True):
    size: Count
    header_size: Annotated[int, Meta(ge=10, le=MAX_HEADER_BYTES + 8)]
    header_checksum: str


class Origin(Struct, frozen=True):
    """The job that wrote a checkpoint."""

    run_id: str
    generation: Count
    attempt: Count
    world_size: Count
    experiment: dict[str, str] | None
    metrics: dict[str, float | None]


class Manifest(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    created: Annotated[float, Meta(ge=0, le=1e11)]
    step: Count | None
    skipped: list[Count]
    origin: Origin | None
    tree: Node
    extras: Node  # What a job stores in addition to the user's tree.
    files: dict[str, DataFile]
    arrays: dict[str, ArrayInfo]
    shards: dict[str, list[Shard]]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


class _FormatVersion(Struct):
    format: str
    version: int


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def chunk_length(item_size: int) -> int:
    """Elements per checksummed chunk."""
    return CHUNK_BYTES // item_size


def encode(manifest: Manifest) -> bytes:
    """Encode the manifest as JSON whose last field is the checksum of all bytes before it."""
    body = msgspec.json.encode(manifest)[:-1]
    if len(body) > MAX_BYTES - 64:
        raise TypeError(
            f"the tree's manifest takes {format_size(len(body))}, over the limit of "
            f"{format_size(MAX_BYTES)}; store long lists of numbers as arrays"
        )
    return b'%s,"checksum":"%s"}\n' % (body, checksum(body).encode())


def decode(data: bytes) -> Manifest:
    try:
        found = msgspec.json.decode(data, type=_FormatVersion)
        _require(found.format == FORMAT and found.version > 0, "is not an elaunch manifest")
        field = _CHECKSUM_FIELD.search(data, max(0, len(data) - 64))
        # The version is checked first, because a later version may define the checksum differently.
        if found.version > VERSION and not (field and _has_damaged_version(data, field)):
            raise NewerFormat(
                f"format version {found.version} is newer than {VERSION}, the latest that this "
                "elaunch reads; upgrade elaunch"
            )
        intact = field and field[1].decode() == checksum(memoryview(data)[: field.start()])
        _require(intact, "fails its checksum: it was edited or damaged")
        manifest = msgspec.json.decode(data, type=Manifest)
    except RecursionError:
        raise DamagedCheckpoint(f"{NAME} is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedCheckpoint(f"{NAME} is malformed: {error}") from None
    validate(manifest)
    return manifest


def _has_damaged_version(data: bytes, field: re.Match[bytes]) -> bool:
    """Whether the manifest would be intact with a known version in place of its own."""
    before, *rest = re.split(rb'(?<="version":)\d+', data[: field.start()], maxsplit=1)
    bodies = (b"%s%d%s" % (before, n, after) for after in rest for n in range(1, VERSION + 1))
    return any(checksum(body) == field[1].decode() for body in bodies)


def read(folder: Folder) -> Manifest:
    size = folder.size(NAME)
    if size is None:
        raise NoCheckpoint(f"there is no checkpoint at {folder}")
    _require(size <= MAX_BYTES, f"is over the limit of {format_size(MAX_BYTES)}")
    try:
        return decode(folder.read(NAME))
    except NewerFormat as error:
        raise NewerFormat(f"{folder}: {error}") from None


def validate(manifest: Manifest) -> None:
    for name in manifest.files:
        _require(_FILE_NAME.fullmatch(name), f"names {name[:80]!r}, not a data file in its folder")
    _require(manifest.shards.keys() == manifest.arrays.keys(), "lists arrays with no shards")
    extents: dict[str, list[tuple[int, int]]] = {name: [] for name in manifest.files}
    for name, info in manifest.arrays.items():
        item_size = _validate_array(name, info, manifest.shards[name])
        for shard in manifest.shards[name]:
            length = boxes.volume(shard.box)
            _require(shard.file in extents, f"puts {name!r} in a file that it does not list")
            chunks = -(-length // chunk_length(item_size))
            _require(len(shard.checksums) == chunks, f"lacks checksums for {name!r}")
            extents[shard.file].append((shard.offset, length * item_size))
    for name, file in manifest.files.items():
        end = file.header_size
        for offset, size in sorted(extents[name]):
            _require(offset == end, f"leaves a gap or an overlap in {name}")
            end += size
        _require(end == file.size, f"does not account for the size of {name}")
    for root in (manifest.tree, manifest.extras):
        _validate_node(root, manifest, 0)


def _validate_array(name: str, info: ArrayInfo, shards: list[Shard]) -> int:
    item_size = info.item_size
    known = item_size and (info.kind == "numpy" or not is_numpy_only(info.dtype))
    _require(known, f"gives {name!r} an unknown dtype")
    possible = len(info.shape) <= MAX_AXES and math.prod(filter(None, info.shape)) < 2**40
    _require(possible, f"gives {name!r} an impossible shape")
    covered = boxes.tiles([shard.box for shard in shards], info.shape)
    _require(covered, f"has shards that do not cover {name!r} exactly once")
    return item_size


def _validate_node(node: Node, manifest: Manifest, depth: int) -> None:
    _require(depth <= tree_nodes.MAX_DEPTH, "is nested too deeply")
    inner: list[Node] = []
    match node:
        case tree_nodes.ArrayNode():
            _require(node.name in manifest.arrays, "refers to an array that it does not list")
        case tree_nodes.ItemsNode():
            inner = node.items
        case tree_nodes.KeyedNode():
            inner = [part for item in node.items for part in item]
        case tree_nodes.ObjectNode():
            inner = [node.state, node.runtime]
        case tree_nodes.PerRankNode():
            _require(node.ranks, "has per-rank state of no rank")
            inner = node.ranks
    for child in inner:
        if isinstance(child, Struct):
            _validate_node(child, manifest, depth + 1)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise DamagedCheckpoint(f"{NAME} {problem}")


def item_size(dtype: str) -> int:
    """Bytes per element, or 0 for a type that cannot be stored."""
    if dtype in _DTYPES:
        return _DTYPES[dtype][0]
    match = _NUMPY_ONLY.fullmatch(dtype)
    if match is None:
        return 0
    if match["chars"]:
        return 4 * int(match["chars"])
    return int(match["real"] or match["complex"] or match["bytes"] or match["time"])


def is_numpy_only(dtype: str) -> bool:
    return dtype not in _DTYPES


def as_safetensors(dtype: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """Return the dtype and shape for a file's header. Types that safetensors lacks become bytes."""
    name = _DTYPES.get(dtype, (0, None))[1]
    return (name, shape) if name else ("U8", (*shape, item_size(dtype)))
