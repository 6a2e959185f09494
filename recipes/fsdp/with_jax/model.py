"""GPT-2's architecture in JAX, with no dropout. with_torch/model.py computes the same.

Weights have the same names and shapes as in the torch model, but are stacked over the blocks.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from ..sizes import Size
from ..weights import Shape

Layer = dict[str, jax.Array]
Weights = dict[str, Layer]  # "ends" and "blocks"


def shapes(size: Size) -> dict[str, dict[str, Shape]]:
    """Each last axis is a multiple of the width. "blocks" has the shapes of one layer."""
    width = size.width
    matrices = {
        "attention_norm": (width,),
        "attention_in": (3 * width, width),
        "attention_out": (width, width),
        "mlp_norm": (width,),
        "mlp_in": (4 * width, width),
        "mlp_out": (width, 4 * width),
    }
    return {
        "ends": {
            "tokens.weight": (size.vocabulary, width),
            "places.weight": (size.context, width),
            "final_norm.weight": (width,),
            "final_norm.bias": (width,),
        },
        "blocks": {f"{name}.weight": shape for name, shape in matrices.items()}
        | {f"{name}.bias": shape[:1] for name, shape in matrices.items()},
    }


def losses(
    weights: Weights, windows: jax.Array, heads: int, gather: Callable[[Layer], Layer]
) -> jax.Array:
    """For each window, the mean loss of predicting each next token.

    `gather` makes one layer's weights whole, just before they are used.
    """

    def block(x: jax.Array, layer: Layer) -> tuple[jax.Array, None]:
        return _block(gather(layer), x, heads), None

    # The backward pass gathers each layer again, so that only one is whole at a time.
    keep_products = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    remat_block = jax.checkpoint(block, policy=keep_products, prevent_cse=False)

    ends = gather(weights["ends"])
    inputs, targets = windows[:, :-1], windows[:, 1:]
    tokens, places = ends["tokens.weight"], ends["places.weight"]
    x = tokens[inputs].astype(places.dtype) + places
    x, _ = jax.lax.scan(remat_block, x, weights["blocks"])
    logits = (_norm(ends, "final_norm", x) @ tokens.astype(x.dtype).T).astype(jnp.float32)
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, targets), axis=1)


def _block(layer: Layer, x: jax.Array, heads: int) -> jax.Array:
    mixed = _linear(layer, "attention_in", _norm(layer, "attention_norm", x))
    query, key, value = jnp.unstack(mixed.reshape(*x.shape[:2], 3, heads, -1), axis=2)
    attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
    x += _linear(layer, "attention_out", attended.reshape(x.shape))
    hidden = jax.nn.gelu(_linear(layer, "mlp_in", _norm(layer, "mlp_norm", x)))
    return x + _linear(layer, "mlp_out", hidden)


def _linear(layer: Layer, name: str, x: jax.Array) -> jax.Array:
    return x @ layer[f"{name}.weight"].T + layer[f"{name}.bias"]


def _norm(layer: Layer, name: str, x: jax.Array) -> jax.Array:
    standard = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5).astype(x.dtype)
    return standard * layer[f"{name}.weight"] + layer[f"{name}.bias"]
