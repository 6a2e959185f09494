"""Runs a batch's passes through the decoder, in one stage or in a pipeline."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from ..batches import Pass
from .gradients import sum_tied_gradients
from .layout import Layout
from .model import Decoder


class Passes:
    """Every rank makes each call, and gets the mean loss of the whole batch."""

    def __init__(self, model: Decoder, layout: Layout) -> None:
        self._model, self._layout = model, layout
        self._schedule: Schedule1F1B | None = None

    def train(self, passes: Iterable[Pass]) -> Tensor:
        """Returns the loss, and accumulates its gradients in the weights' `grad`."""
        total = torch.zeros((), device=self._layout.device)
        if self._layout.stages:
            total += sum(self._train_in_pipeline([*passes]))
        else:
            for inputs, targets, row_weights in map(self._on_device, passes):
                losses = self._model(inputs, targets)
                torch.autograd.backward(self._scaled_loss(losses, row_weights))
                total += (losses.detach() * row_weights).sum()
        return self._over_all_ranks(total)

    @torch.no_grad()
    def held_out_loss(self, model: Decoder, passes: Iterable[Pass]) -> float:
        """This uses no schedule, because a schedule is bound to one model and one batch shape."""
        layout, (stage, _) = self._layout, self._layout.stage
        total = torch.zeros((), device=layout.device)
        for x, targets, row_weights in map(self._on_device, passes):
            if not model.is_first:
                x = x.new_empty((*x.shape, model.width), dtype=layout.dtype)
                dist.recv(x, layout.rank_of(stage - 1))
            x = model(x, targets)
            if model.is_last:
                total += (x * row_weights).sum()
            else:
                dist.send(x, layout.rank_of(stage + 1))
        return self._over_all_ranks(total).item()

    def _train_in_pipeline(self, passes: list[Pass]) -> list[Tensor]:
        """Each pass is one microbatch. Only the last stage has any losses to return."""
        model, layout = self._model, self._layout
        if self._schedule is None:  # every step has the same number and shape of passes
            assert layout.stages
            group = layout.stages.get_group()
            stage = PipelineStage(model, *layout.stage, layout.device, group=group)
            self._schedule = Schedule1F1B(stage, len(passes), self._scaled_loss, scale_grads=False)
        on_device = map(self._on_device, passes)
        inputs, targets, row_weights = map(torch.cat, zip(*on_device, strict=True))
        first_inputs = [inputs] if model.is_first else []
        losses: list[Tensor] = []
        # The schedule passes `targets` to the model, and `target` to the loss function.
        self._schedule.step(*first_inputs, targets=targets, target=row_weights, losses=losses)
        sum_tied_gradients(model, layout)
        return [loss.detach() / layout.shards.size() for loss in losses]

    def _scaled_loss(self, losses: Tensor, row_weights: Tensor) -> Tensor:
        # FSDP2 averages the gradients over the shards, but `row_weights` assume a sum.
        return (losses * row_weights).sum() * self._layout.shards.size()

    def _on_device(self, one: Pass) -> tuple[Tensor, Tensor, Tensor]:
        windows, row_weights = (torch.from_numpy(array).to(self._layout.device) for array in one)
        return windows[:, :-1].long(), windows[:, 1:].long(), row_weights

    def _over_all_ranks(self, total: Tensor) -> Tensor:
        """Only the last stage has a loss, and all of its tensor ranks have the same one."""
        if self._layout.tensor and self._layout.tensor.get_local_rank() > 0:
            total.zero_()
        dist.all_reduce(total)
        return total
