"""LAMB: Adam, with each tensor's update rescaled to the norm of that tensor."""

from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import ParamsT


class Lamb(torch.optim.Optimizer):
    """A parameter group with `rescale=False` takes plain AdamW steps."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"rescale": True})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]  # it takes no closure
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is None:
                    continue
                update = self._adam_update(weights, weights.grad, group)
                update.add_(weights, alpha=group["weight_decay"])
                if group["rescale"]:
                    weight_norm, update_norm = weights.norm(), update.norm()
                    both_positive = (weight_norm > 0) & (update_norm > 0)
                    update.mul_(torch.where(both_positive, weight_norm / update_norm, 1.0))
                weights.sub_(update, alpha=group["lr"])

    def _adam_update(
        self, weights: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]
    ) -> torch.Tensor:
        state, (beta1, beta2) = self.state[weights], group["betas"]
        if not state:
            state.update(step=0, mean=torch.zeros_like(weights), square=torch.zeros_like(weights))
        state["step"] += 1
        state["mean"].lerp_(gradient, 1 - beta1)
        state["square"].lerp_(gradient.square(), 1 - beta2)
        mean: torch.Tensor = state["mean"] / (1 - beta1 ** state["step"])
        square: torch.Tensor = state["square"] / (1 - beta2 ** state["step"])
        return mean.div_(square.sqrt_().add_(group["eps"]))


def lamb_for(model: nn.Module, learning_rate: float, weight_decay: float) -> Lamb:
    """Vectors are neither decayed nor rescaled: a rescaled bias would barely move from zero."""
    matrices = [weights for weights in model.parameters() if weights.ndim > 1]
    vectors = [weights for weights in model.parameters() if weights.ndim == 1]
    groups: list[dict[str, Any]] = [
        {"params": matrices, "weight_decay": weight_decay},
        {"params": vectors, "rescale": False},
    ]
    return Lamb(groups, learning_rate)
