"""The trained state, its sharding over the devices, and the compiled programs that use it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from elaunch.recipes.common.jax_ranks import by_rows, replicated
from elaunch.recipes.common.schedule import learning_rate

from . import table
from .features import Features
from .files import CATEGORIES, INTEGERS
from .model import DLRM
from .sizes import Size


class Weights(NamedTuple):
    table: table.Table
    mlps: Any
    adam: Any


class Learner:
    def __init__(self, mesh: Mesh, size: Size, seed: int) -> None:
        self.mesh, self.size, self._seed = mesh, size, seed
        self._model = DLRM(size)
        rate = partial(learning_rate, peak=size.learning_rate, warmup_steps=size.warmup_steps)
        self._adam = optax.adam(rate)

        everywhere = replicated(mesh)
        shardings: Any = (table.sharding(mesh, size.table_rows), everywhere, everywhere)
        self.create = jax.jit(self._create, out_shardings=Weights(*shardings))
        # Donating the weights lets the table be updated in place.
        self.train = jax.jit(
            self._train, donate_argnums=0, out_shardings=(Weights(*shardings), everywhere)
        )
        self.predict = jax.jit(self._predict, out_shardings=by_rows(mesh))

    def _create(self) -> Weights:
        table_key, mlp_key = jax.random.split(jax.random.key(self._seed))
        rows, width = self.size.table_rows, self.size.width
        mlps = self._model.init(mlp_key, jnp.ones((1, INTEGERS)), jnp.ones((1, CATEGORIES, width)))
        return Weights(table.create(rows, width, table_key), mlps, self._adam.init(mlps))

    def _train(
        self, weights: Weights, batch: Features, row_weights: jax.Array
    ) -> tuple[Weights, jax.Array]:
        def mean_loss(mlps: Any, embedded: jax.Array) -> Any:
            logits = self._model.apply(mlps, batch.dense, embedded)
            losses = optax.sigmoid_binary_cross_entropy(logits, batch.labels)
            return (losses * row_weights).sum() / self.size.batch_size

        embedded = table.look_up(self.mesh, weights.table, batch.ids)
        loss, (for_mlps, for_rows) = jax.value_and_grad(mean_loss, (0, 1))(weights.mlps, embedded)
        rate = self.size.table_learning_rate
        new_table = table.update(self.mesh, weights.table, batch.ids, for_rows, rate)
        changes, adam = self._adam.update(for_mlps, weights.adam)
        return Weights(new_table, optax.apply_updates(weights.mlps, changes), adam), loss

    def _predict(self, weights: Weights, batch: Features) -> Any:
        embedded = table.look_up(self.mesh, weights.table, batch.ids)
        return self._model.apply(weights.mlps, batch.dense, embedded)
