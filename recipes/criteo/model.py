"""DLRM's dense part: two MLPs, and between them the dot products of all pairs of vectors."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from .sizes import Size


class DLRM(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, dense: jax.Array, embedded: jax.Array) -> jax.Array:
        """Logits [rows], from `dense` [rows, 13] and `embedded` [rows, 26, width]."""
        for layer, width in enumerate(self.size.bottom):
            dense = nn.relu(nn.Dense(width, name=f"bottom_{layer}")(dense))

        vectors = jnp.concatenate([dense[:, None], embedded], axis=1)
        products = jnp.einsum("bik,bjk->bij", vectors, vectors)
        first, second = np.triu_indices(vectors.shape[1], k=1)
        hidden = jnp.concatenate([dense, products[:, first, second]], axis=1)

        for layer, width in enumerate(self.size.top):
            hidden = nn.relu(nn.Dense(width, name=f"top_{layer}")(hidden))
        return nn.Dense(1, name="output")(hidden)[:, 0]
