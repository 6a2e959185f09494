"""Shampoo against the same maths in NumPy, with roots from a float64 eigendecomposition."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

from elaunch.recipes.common.jax_ranks import AXIS
from elaunch.recipes.librispeech.with_jax.inverse_roots import (
    DAMPING,
    inverse_fourth_root,
    inverse_fourth_roots,
)
from elaunch.recipes.librispeech.with_jax.shampoo import scale_by_shampoo

root_of = jax.jit(inverse_fourth_root)


def mesh_of(devices):
    return Mesh(np.array(jax.devices()[:devices]), (AXIS,))


def direct_root(matrix):
    values, vectors = np.linalg.eigh(matrix.astype(np.float64))
    return vectors * (values + DAMPING * values.sum()) ** -0.25 @ vectors.T


def with_eigenvalues(values, seed=0):
    vectors, _ = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(values),) * 2))
    return (vectors * values @ vectors.T).astype(np.float32)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("side", [96, pytest.param(1024, marks=pytest.mark.drill)])
@pytest.mark.parametrize(
    ("largest", "smallest", "tolerance"),
    [(1, 1e-2, 1e-5), (1e-20, 1e-22, 1e-5), (1e12, 1e6, 1e-3), (1, 1e-30, 1e-2)],
    ids=["mild", "tiny", "ill-conditioned", "singular"],
)
def test_inverse_roots_agree_with_an_eigendecomposition(side, largest, smallest, tolerance):
    matrix = with_eigenvalues(np.geomspace(largest, smallest, side))
    assert error(root_of(matrix), direct_root(matrix)) < tolerance


@pytest.mark.parametrize("values", [np.zeros(96), np.linspace(-0.01, 1, 96)])
def test_a_matrix_with_no_root_gets_none(values):
    assert np.isnan(root_of(with_eigenvalues(values))).all()


def test_each_device_computes_only_its_share_of_the_roots():
    def operations(devices):
        roots = jax.jit(partial(inverse_fourth_roots, mesh_of(devices)))
        stacks = [np.ones((count, 32, 32), np.float32) for count in (5, 1, 2)]
        return roots.lower(stacks).compile().cost_analysis()["flops"]

    assert operations(3) / operations(1) == pytest.approx(3 / 8, rel=0.1)


def test_steps_follow_the_definition_also_when_the_state_moves_to_another_mesh():
    random, decay = np.random.default_rng(0), 0.9
    # The kernel is a matrix of 6 by 7, whose blocks are 3 by 4 and 3 by 3.
    blocks = [np.s_[row : row + 3, column : column + 4] for row in (0, 3) for column in (0, 4)]
    gradients = random.normal(size=(7, 6, 7)).astype(np.float32)
    gradients[:5, :3, :4] = 0  # this block has no root at first, and must do without
    lefts, rights, roots = [0] * 4, [0] * 4, [(np.eye(3), np.eye(4))] * 4

    graft = optax.stateless(lambda tree, _: jax.tree.map(jax.numpy.sign, tree))
    first, second = (scale_by_shampoo(mesh_of(n), graft, 4, decay, roots_every=3) for n in (3, 2))
    trees = [{"kernel": each.reshape(2, 3, 7), "bias": each[-1]} for each in gradients]
    state = jax.jit(first.init)(trees[0])
    updates = [jax.jit(first.update)] * 4 + [jax.jit(second.update)] * 3

    for step, (gradient, tree, update) in enumerate(zip(gradients, trees, updates, strict=True), 1):
        direction = np.zeros((6, 7))
        for n, place in enumerate(blocks):
            block = gradient[place].astype(np.float64)
            lefts[n] = decay * lefts[n] + (1 - decay) * block @ block.T
            rights[n] = decay * rights[n] + (1 - decay) * block.T @ block
            if step % 3 == 0 and lefts[n].any():
                roots[n] = direct_root(lefts[n]), direct_root(rights[n])
            if step >= 3:
                direction[place] = roots[n][0] @ block @ roots[n][1]
        expected = np.sign(gradient)
        if step >= 3:
            expected = direction * np.linalg.norm(expected) / np.linalg.norm(direction)

        found, state = jax.device_get(update(tree, state))
        assert error(found["kernel"].reshape(6, 7), expected) < 1e-2
        assert np.array_equal(found["bias"], np.sign(tree["bias"]))
