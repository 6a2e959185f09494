"""The state of a `Trainer`'s loop and callbacks, and the batch size that it trains with."""

import collections
import copy
import json
import os
from collections.abc import Iterator
from typing import Any

import transformers

from elaunch.adapters.batch_split import BatchSplit, SplitOptions
from elaunch.adapters.stored_forms import RecordLog
from elaunch.checkpoint.plugins import has_state_dict

# The rest of a TrainerState follows from this launch's arguments.
_STATE_FIELDS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
_COUNTERS = (
    "_tr_loss",
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
    "current_flos",
)
# TRL's trainers count tokens, and reuse generated samples for several steps.
_OF_SUBCLASSES = ("_total_train_tokens", "_step")
_ORDERS_OF_ANY_SPLIT = ("random", "sequential")


def loop_state(trainer: Any, history: RecordLog) -> dict[str, Any]:
    own = vars(trainer)
    return {
        "state": {name: getattr(trainer.state, name) for name in _STATE_FIELDS},
        "counters": {name: own[name] for name in (*_COUNTERS, *_OF_SUBCLASSES) if name in own},
        "samples": own.get("_buffered_inputs"),
        "metrics": json.dumps(_metric_lists(trainer), default=float),
        "history": history.encode(trainer.state.log_history),
    }


def load_loop_state(trainer: Any, stored: dict[str, Any]) -> None:
    state = trainer.state
    vars(state).update(stored["state"], log_history=RecordLog.decode(stored["history"]))
    if state.best_model_checkpoint and not os.path.isdir(state.best_model_checkpoint):
        state.best_model_checkpoint = None  # A better one from a lost step has replaced it.
    vars(trainer).update(copy.deepcopy(stored["counters"]))
    trainer._tr_loss = trainer._tr_loss.to(trainer.args.device)
    if stored.get("samples") is not None:  # Without them, TRL generates others.
        trainer._buffered_inputs = stored["samples"]
    for mode, lists in _metric_lists(trainer).items():
        lists.update(json.loads(stored["metrics"]).get(mode, {}))


def skip_batches(trainer: Any, count: int) -> None:
    """TRL counts batches to know when to generate. Its samples may be what made the step fail."""
    if hasattr(trainer, "_buffered_inputs"):
        trainer._step += count
        trainer._buffered_inputs = None


def _metric_lists(trainer: Any) -> dict[str, Any]:
    """Return the values that TRL's trainers collect between two logs, by mode."""
    found = getattr(trainer, "_metrics", None)
    modes = found.items() if isinstance(found, dict) else ()
    return {mode: lists for mode, lists in modes if isinstance(lists, collections.defaultdict)}


def callback_states(trainer: Any) -> dict[str, Any]:
    return {
        name: each.state_dict() if has_state_dict(each) else each.state().get("attributes", {})
        for name, each in _stateful_callbacks(trainer)
    }


def load_callback_states(trainer: Any, stored: dict[str, Any]) -> None:
    """The callbacks stay the script's own objects, with this launch's arguments."""
    for name, callback in _stateful_callbacks(trainer):
        if name in stored and has_state_dict(callback):
            callback.load_state_dict(stored[name])
        elif name in stored:
            for attribute, value in stored[name].items():
                setattr(callback, attribute, value)


def _stateful_callbacks(trainer: Any) -> Iterator[tuple[str, Any]]:
    seen: collections.Counter[str] = collections.Counter()
    for each in trainer.callback_handler.callbacks:
        if has_state_dict(each) or isinstance(each, transformers.trainer_callback.ExportableState):
            seen[name := type(each).__name__] += 1
            yield (name if seen[name] == 1 else f"{name} {seen[name]}"), each


def split_options(trainer: Any) -> SplitOptions:
    args = trainer.args
    rows = trainer._train_batch_size * args.gradient_accumulation_steps * args.world_size
    keeps_order = (
        type(trainer).get_train_dataloader is transformers.Trainer.get_train_dataloader
        and type(trainer)._get_train_sampler is transformers.Trainer._get_train_sampler
        and args.train_sampling_strategy in _ORDERS_OF_ANY_SPLIT
        and hasattr(trainer.train_dataset, "__getitem__")
        and hasattr(trainer.train_dataset, "__len__")
        and not trainer.accelerator.split_batches
        and args.n_gpu <= 1
        and trainer.get_total_train_batch_size(args) == rows  # Each rank has its own rows.
    )
    return SplitOptions(size=keeps_order, accumulation=keeps_order)


def use_split(trainer: Any, split: BatchSplit) -> None:
    args = trainer.args
    trainer._train_batch_size = args.per_device_train_batch_size = split.size
    args.gradient_accumulation_steps = split.accumulation
    if trainer.is_deepspeed_enabled:
        trainer.accelerator.state.deepspeed_plugin.deepspeed_config.update(
            train_micro_batch_size_per_gpu=split.size,
            gradient_accumulation_steps=split.accumulation,
            train_batch_size=split.rows,
        )
