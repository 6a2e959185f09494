"""Presents a stored tree as plain containers, with arrays that are read on demand."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from elaunch.checkpoint import boxes, export, optimizers, reader, tree_nodes, values
from elaunch.checkpoint.arrays import HostBlock, Raw, numpy_dtype
from elaunch.checkpoint.errors import StateMismatch
from elaunch.checkpoint.finite import path_of
from elaunch.checkpoint.manifest import ArrayInfo, Manifest
from elaunch.checkpoint.storage import Folder
from elaunch.checkpoint.tree_nodes import Node, Parameter


@dataclass(frozen=True, eq=False, repr=False)
class StoredArray:
    folder: Folder
    stored: Manifest
    name: str

    @property
    def info(self) -> ArrayInfo:
        return self.stored.arrays[self.name]

    def read_into(self, out: Raw) -> None:
        block = HostBlock(boxes.whole(self.info.shape), None, out)
        reader.read_arrays(self.folder, self.stored, [(self.name, [block])])

    def to_numpy(self) -> Raw:
        array = np.empty(self.info.shape, numpy_dtype(self.info.dtype))
        self.read_into(array)
        return array

    def unsupported_by(self, library: str) -> StateMismatch:
        return StateMismatch(
            f"{library} has no {self.info.dtype} for {self.name}; export a subtree without it"
        )


def plain_tree(folder: Folder, stored: Manifest, node: Node) -> Any:
    """Keys become strings, as both DCP and Orbax need."""
    match node := export.shared_value(node):
        case tree_nodes.ArrayNode():
            return StoredArray(folder, stored, node.name)
        case tree_nodes.ValueNode():
            return values.decode(node)
        case tree_nodes.ObjectNode():
            state = plain_tree(folder, stored, optimizers.in_torch_form(node))
            return _with_parameter_names(state, optimizers.stored_parameters(node))
    if not isinstance(node, tree_nodes.BRANCHES):
        return node
    inner = {key: plain_tree(folder, stored, child) for key, child in tree_nodes.children(node)}
    if isinstance(node, tree_nodes.KeyedNode):
        return inner
    # DCP pickles a tuple whole, so only a tuple of plain values, such as Adam's betas, stays one.
    is_flat = not any(isinstance(it, StoredArray | dict | list) for it in inner.values())
    is_tuple = isinstance(node, tree_nodes.ItemsNode) and node.kind == "tuple"
    return tuple(inner.values()) if is_tuple and is_flat else list(inner.values())


def _with_parameter_names(state: Any, parameters: list[Parameter]) -> Any:
    """Key an optimizer's state by the names in its module, as torch's `get_state_dict` does."""
    in_order = sorted(parameters, key=lambda each: each.group)
    names = [path_of(each.array).rpartition("/")[2] for each in in_order if each.array]
    if not parameters or len(set(names)) < len(parameters):
        return state
    state["state"] = {names[int(position)]: entry for position, entry in state["state"].items()}
    for group in state["param_groups"]:
        group["params"] = [names[position] for position in group["params"]]
    return state
