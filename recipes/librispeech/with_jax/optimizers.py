"""The optimizers that `recipe.optimizer` chooses between."""

from functools import partial

import optax
from jax.sharding import Mesh

from elaunch.recipes.common.schedule import learning_rate

from ..settings import Settings
from ..sizes import BETAS
from .shampoo import scale_by_shampoo


def make_optimizer(settings: Settings, mesh: Mesh) -> optax.GradientTransformation:
    """Shampoo's steps are about as long as AdamW's, so the two share all settings."""
    size = settings.resolved_size()
    momentum, decay = BETAS
    if settings.optimizer == "shampoo":
        rmsprop = optax.scale_by_rms(decay, eps_in_sqrt=False, bias_correction=True)
        shampoo = scale_by_shampoo(mesh, rmsprop, size.shampoo_block, decay)
        direction = optax.chain(shampoo, optax.ema(momentum))
    else:
        direction = optax.scale_by_adam(momentum, decay)
    schedule = partial(learning_rate, peak=size.learning_rate, warmup_steps=size.warmup_steps)
    return optax.chain(
        optax.clip_by_global_norm(settings.max_gradient_norm),
        direction,
        optax.add_decayed_weights(settings.weight_decay),
        optax.scale_by_learning_rate(schedule),
    )
