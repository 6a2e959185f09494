"""The Conformer of with_torch/model.py in Flax. The same weights give the same output."""

import math
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import Array

from ..batches import Batch
from ..features import MEL_BINS
from ..sizes import Size
from ..text import BLANK, LABEL_COUNT

Weights = Any  # nested dicts of arrays

_LayerNorm = partial(nn.LayerNorm, epsilon=1e-5, use_fast_variance=False)


class _Layer(nn.Module):
    size: Size
    dtype: Any = jnp.float32  # of the products; weights and normalisation stay in float32

    @nn.nowrap
    def dense(self, name: str, outputs: int, x: Array) -> Array:
        return nn.Dense(outputs, dtype=self.dtype, name=name)(x)

    @nn.nowrap
    def dropout(self, x: Array) -> Array:
        """Active only when `apply` is given a "dropout" key."""
        return cast(Array, nn.Dropout(self.size.dropout)(x, not self.has_rng("dropout")))


class Conformer(_Layer):
    @nn.compact
    def __call__(self, features: Array, frame_counts: Array) -> tuple[Array, Array]:
        """Logits of shape (rows, frames / 4, labels), and how many of each row's are real."""
        x, counts = Subsampling(self.size, self.dtype, name="subsampling")(features, frame_counts)
        x = self.dropout(x + sinusoids(x.shape[1], x.shape[2]))
        real = is_real(counts, x.shape[1])
        for number in range(self.size.layers):
            x = Block(self.size, self.dtype, name=f"block_{number}")(x, real)
        return self.dense("head", LABEL_COUNT, x).astype(jnp.float32), counts


class Subsampling(_Layer):
    @nn.compact
    def __call__(self, features: Array, counts: Array) -> tuple[Array, Array]:
        x = features[..., None]
        for number in range(2):
            convolution = nn.Conv(
                self.size.subsampling_channels,
                kernel_size=(3, 3),
                strides=2,
                padding=1,
                dtype=self.dtype,
                name=f"convolution_{number}",
            )
            x = nn.relu(convolution(x * is_real(counts, x.shape[1])[:, :, None, None]))
            counts = (counts + 1) // 2
        x = self.dense("projection", self.size.width, x.swapaxes(2, 3).reshape(*x.shape[:2], -1))
        return _LayerNorm(name="norm")(x), counts


class Block(_Layer):
    @nn.compact
    def __call__(self, x: Array, real: Array) -> Array:
        size, dtype = self.size, self.dtype
        x = x + self.dropout(FeedForward(size, dtype, name="first_feed_forward")(x)) / 2
        x = x + self.dropout(SelfAttention(size, dtype, name="attention")(x, real))
        x = x + self.dropout(Convolution(size, dtype, name="convolution")(x, real))
        x = x + self.dropout(FeedForward(size, dtype, name="second_feed_forward")(x)) / 2
        return cast(Array, _LayerNorm(name="norm")(x))


class FeedForward(_Layer):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = self.dense("hidden", 4 * self.size.width, _LayerNorm(name="norm")(x))
        return self.dense("output", self.size.width, nn.silu(x))


class SelfAttention(_Layer):
    @nn.compact
    def __call__(self, x: Array, real: Array) -> Array:
        projected = self.dense("query_key_value", 3 * self.size.width, _LayerNorm(name="norm")(x))
        by_head = projected.reshape(*x.shape[:2], 3, self.size.heads, -1)
        query, key, value = jnp.unstack(by_head, axis=2)
        attended = jax.nn.dot_product_attention(query, key, value, mask=real[:, None, None, :])
        return self.dense("output", self.size.width, attended.reshape(x.shape))


class Convolution(_Layer):
    @nn.compact
    def __call__(self, x: Array, real: Array) -> Array:
        width = self.size.width
        x = nn.glu(self.dense("gate", 2 * width, _LayerNorm(name="gate_norm")(x)))
        x = Depthwise(self.size, name="depthwise")(x * real[:, :, None])
        return self.dense("output", width, nn.silu(_LayerNorm(name="output_norm")(x)))


class Depthwise(_Layer):
    """A sum of shifted copies, because XLA's grouped convolution is very slow on a CPU."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        taps, frames = self.size.kernel, x.shape[1]
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (taps, self.size.width))
        bias: Array = self.param("bias", nn.initializers.zeros, (self.size.width,))
        padded = jnp.pad(x, ((0, 0), ((taps - 1) // 2, taps // 2), (0, 0)))
        return sum((padded[:, tap : tap + frames] * kernel[tap] for tap in range(taps)), bias)


def is_real(counts: Any, length: int) -> Array:
    """A mask of shape (rows, length) that is false on padding."""
    return jnp.less(jnp.arange(length), counts[:, None])


def sinusoids(frames: int, width: int) -> Array:
    rates = jnp.exp(jnp.arange(0, width, 2) * (-math.log(10_000) / width))
    angles = jnp.arange(frames)[:, None] * rates
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)


def initial_weights(model: Conformer, seed: int) -> Weights:
    """Initialise kernels as torch does. Uses NumPy, because `model.init` is slow to compile."""
    random = np.random.default_rng(seed)

    def draw(path: tuple[Any, ...], like: jax.ShapeDtypeStruct) -> Any:
        if path[-1].key == "kernel":
            bound = math.prod(like.shape[:-1]) ** -0.5
            return random.uniform(-bound, bound, like.shape).astype(like.dtype)
        return np.full(like.shape, 1 if path[-1].key == "scale" else 0, like.dtype)

    example = np.zeros((1, 4, MEL_BINS), np.float32), np.array([4])
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), *example))
    return jax.tree.map_with_path(draw, shapes["params"])


def predict(
    model: Conformer, weights: Weights, batch: Batch, dropout_key: Array | None = None
) -> tuple[Array, Array]:
    """Each frame's logits in float32, and each row's count of real frames."""
    keys = {} if dropout_key is None else {"dropout": dropout_key}
    outputs: Any = model.apply({"params": weights}, batch.features, batch.frame_counts, rngs=keys)
    return outputs[0], outputs[1]


def ctc_losses(
    model: Conformer, weights: Weights, batch: Batch, dropout_key: Array | None = None
) -> Array:
    """Each row's loss per character. It is 0 for a row of padding."""
    logits, counts = predict(model, weights, batch, dropout_key)
    real_frames = is_real(counts, logits.shape[1])
    real_labels = is_real(batch.label_counts, batch.labels.shape[1])
    with jax.default_matmul_precision("highest"):  # optax picks the labels' scores by a product
        losses = optax.ctc_loss(
            logits, 1.0 - real_frames, batch.labels, 1.0 - real_labels, blank_id=BLANK
        )
    # CTC needs a frame per letter, and one more per doubled letter. Shorter rows get a loss of 0.
    doubled = (real_labels[:, 1:] & (batch.labels[:, 1:] == batch.labels[:, :-1])).sum(axis=1)
    fits = counts >= doubled + batch.label_counts
    return jnp.where(fits, losses / jnp.maximum(batch.label_counts, 1), 0)
