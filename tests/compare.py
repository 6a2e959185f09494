"""Trees reduced to plain data that is equal only if the trees are the same, bit for bit."""

import jax
import numpy as np
import torch


def bits(tree):
    if isinstance(tree, torch.Tensor):
        dense = tree.detach().resolve_conj().resolve_neg().flatten().clone()
        dense = dense.new_empty(dense.shape).copy_(dense)  # one element may keep any stride
        raw = dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""
        return "torch", str(tree.dtype), tuple(tree.shape), raw
    if isinstance(tree, jax.Array):
        is_key = jax.dtypes.issubdtype(tree.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(tree) if is_key else tree)
        return "jax", str(tree.dtype), tree.shape, data.tobytes()
    if isinstance(tree, np.ndarray | np.generic):
        return type(tree).__name__, str(tree.dtype), tree.shape, tree.tobytes()
    if isinstance(tree, dict):
        return "dict", [(bits(key), bits(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree).__name__, [bits(item) for item in tree]
    return type(tree).__name__, repr(tree)
