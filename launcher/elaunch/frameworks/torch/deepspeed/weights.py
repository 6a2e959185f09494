"""The weights and buffers of a model that DeepSpeed trains, under the model's own names."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from elaunch.checkpoint import tree_nodes
from elaunch.checkpoint.plugins import Deferred, Fitted, Stateful, StoredState
from elaunch.frameworks.torch import modules
from elaunch.frameworks.torch.deepspeed import partitions

_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")
_FORMAT_1_PREFIX = "module."  # Format 1 stored an engine as it did any other module.


def stateful(model: nn.Module, engine: Any) -> Stateful:
    """`engine` is None for a model that has none yet, or that is only a part of an engine's."""
    plain = modules.stateful(model)

    def template() -> dict[str, Any]:
        assert plain.template
        return {**plain.template(), **_arrays(model)}

    def fit(stored: StoredState) -> Fitted:
        like = template()
        names = [name for name, _ in tree_nodes.children(stored.node)]
        is_old = like.keys().isdisjoint(names) and all(
            name.startswith(_FORMAT_1_PREFIX) for name in names
        )
        prefix = _FORMAT_1_PREFIX if is_old else ""

        def load(state: dict[str, Any]) -> Deferred | None:
            named = {name.removeprefix(prefix): value for name, value in state.items()}
            _load(model, engine, stored.notes, named)
            warning = (
                "the checkpoint has only the DeepSpeed engine's weights; the rest starts afresh"
            )
            return partial(str, warning) if is_old else None

        return Fitted({prefix + name: value for name, value in like.items()}, load)

    return replace(
        plain,
        state=lambda: {**plain.state(), **_arrays(model)},
        template=template,
        load=partial(_load, model, engine, {}),
        fit=fit,
    )


def stored_name(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def master_note(partition: partitions.Partition) -> tuple[str, int]:
    """Return the key in `StoredState.notes` which says that the load reads this master copy."""
    return "master", id(partition.master)


def _partitioned(model: nn.Module) -> dict[str, Any]:
    if not any(map(partitions.is_partitioned, model.parameters())):
        return {}
    found = model.state_dict(keep_vars=True).items()
    return {stored_name(name): each for name, each in found if partitions.is_partitioned(each)}


def _arrays(model: nn.Module) -> dict[str, Any]:
    return {
        name: partitions.block_array(partitions.own_slice(each), each.ds_tensor, is_split=True)
        if each.ds_numel
        else torch.empty(each.ds_shape, dtype=each.dtype)
        for name, each in _partitioned(model).items()
    }


def _load(model: nn.Module, engine: Any, notes: dict[Any, Any], state: dict[str, Any]) -> None:
    partitioned = _partitioned(model)  # These have been filled in place.
    modules.stateful(model).load({**state, **partitioned})
    if partitioned:
        _drop_gathered_copies(engine, list(partitioned.values()))
    for partition in partitions.partitions_of(engine) if engine is not None else ():
        if partition.has_own_master and master_note(partition) not in notes:
            partition.set_master_from_weights()


def _drop_gathered_copies(engine: Any, parameters: list[Any]) -> None:
    """Small parameters stay gathered between steps, and those copies have the old values."""
    wrapper = None if engine is None else engine.optimizer
    offload: Any = getattr(wrapper, "parameter_offload", wrapper)
    if hasattr(offload, "partition_all_parameters"):
        offload.partition_all_parameters()
    for each in parameters:
        each.partition()
        each.ds_secondary_tensor = None  # The copy that zero_hpz_partition_size keeps.
    if type(wrapper).__name__ == partitions.STAGE_3:
        engine.optimizer.checkpoint_event_epilogue()  # It gathers the small ones again.
