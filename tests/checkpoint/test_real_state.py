"""The state of real training libraries: go on from a checkpoint, and get the same bits."""

import flax.linen
import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torchdata.stateful_dataloader import StatefulDataLoader

import elaunch
from compare import bits


def torch_state(seed, optimizer_class):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    optimizer = optimizer_class(model.parameters(), lr=0.1)
    schedulers = torch.optim.lr_scheduler
    stages = [
        schedulers.LambdaLR(optimizer, lambda n: n + 1),
        schedulers.MultiStepLR(optimizer, [1]),
    ]
    schedule = schedulers.SequentialLR(optimizer, stages, [2])
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}


def train_torch(state, steps):
    model, optimizer, schedule, scaler = state.values()
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(model(torch.eye(4)).square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    return bits([model.state_dict(), scaler.get_scale(), schedule.get_last_lr()])


@pytest.mark.filterwarnings("ignore:.*lr_scheduler")
@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize(
    "optimizer", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.Adagrad]
)
def test_torch_training_continues_exactly(tmp_path, optimizer, steps_before, anywhere):
    original = torch_state(0, optimizer)
    train_torch(original, steps_before)
    elaunch.save(original, tmp_path)
    expected = train_torch(original, 3)
    for steps_of_its_own in (0, 1):
        other = torch_state(1, optimizer)
        train_torch(other, steps_of_its_own)
        assert train_torch(elaunch.load(tmp_path, like=other), 3) == expected


def test_fp32_moments_of_bf16_weights_are_not_rounded(tmp_path):
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    saved, fresh = torch.optim.SGD([weight]), torch.optim.SGD([weight])
    saved.state[weight]["master"] = torch.full((2,), 1.0001)
    elaunch.save(saved, tmp_path)
    assert bits(elaunch.load(tmp_path, fresh).state[weight]) == bits(saved.state[weight])


@pytest.mark.parametrize(
    ("names", "width", "optimizer", "message"),
    [
        ("a", 2, torch.optim.Adam, r"sizes \[4\], wanted \[2\]"),
        ("ab", 2, torch.optim.SGD, "stored Adam, wanted SGD"),
        ("ab", 3, torch.optim.Adam, r"parameter of shape \[2, 2\], wanted for shape \[3, 2\]"),
    ],
)
def test_an_optimizer_of_other_parameters_does_not_fit(tmp_path, names, width, optimizer, message):
    def state(names, width, optimizer):
        model = nn.ModuleDict([(name, nn.Linear(2, width)) for name in names])
        return {"optimizer": optimizer(model.parameters()), "model": model}

    elaunch.save(state("ab", 2, torch.optim.Adam), tmp_path)
    with pytest.raises(elaunch.StateMismatch, match=message):
        elaunch.load(tmp_path, state(names, width, optimizer))


def test_a_lazy_layer_takes_the_stored_shape(tmp_path):
    original = nn.Linear(3, 2)
    elaunch.save(original, tmp_path)
    assert (elaunch.load(tmp_path, nn.LazyLinear(2)).weight == original.weight).all()


def test_wrappers_leave_no_trace_in_the_names(tmp_path):
    def bare():
        return nn.ModuleDict({"module": nn.Linear(1, 1), "inner": nn.BatchNorm1d(1)})

    def wrapped(model):
        model["inner"] = checkpoint_wrapper(torch.compile(model["inner"]))
        return torch.compile(nn.DataParallel(model))

    original, other = bare(), bare()
    expected = bits(original.state_dict())
    elaunch.save(wrapped(original), tmp_path)
    assert bits(elaunch.load(tmp_path)) == expected
    elaunch.load(tmp_path, wrapped(other))
    assert other["module"].weight == original["module"].weight


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*set_vital")
def test_a_stateful_dataloader_resumes_mid_epoch(tmp_path, workers):
    def loader():
        return StatefulDataLoader(range(40), batch_size=4, shuffle=True, num_workers=workers)

    original = loader()
    batches = iter(original)
    for _ in range(3):
        next(batches)
    elaunch.save(elaunch.PerRank(original), tmp_path)
    resumed = elaunch.load(tmp_path, elaunch.PerRank(loader())).value
    assert bits(list(resumed)) == bits(list(batches))


OPTIMIZER = optax.MultiSteps(
    optax.chain(
        optax.clip(1), optax.inject_hyperparams(optax.adamw)(optax.cosine_decay_schedule(1, 9))
    ),
    2,
)


def test_linen_and_optax_continue_exactly(tmp_path, anywhere):
    layer = flax.linen.Dense(2)

    def create(seed):
        params = flax.core.freeze(layer.init(jax.random.key(seed), jnp.ones(2)))
        return TrainState.create(apply_fn=layer.apply, params=params, tx=OPTIMIZER)

    @jax.jit
    def step(state):
        return state.apply_gradients(grads=state.params)

    elaunch.save(create(0), tmp_path)
    assert elaunch.load(tmp_path, jax.eval_shape(lambda: create(1))).step == 0
    original = step(step(step(create(0))))
    elaunch.save(original, tmp_path)
    for like in (create(1), jax.eval_shape(lambda: step(create(1)))):
        resumed = elaunch.load(tmp_path, like)
        assert bits(jax.tree.leaves(step(resumed))) == bits(jax.tree.leaves(step(original)))


@pytest.mark.parametrize("as_state", [False, True])
def test_nnx_continues_exactly(tmp_path, as_state):
    def create(seed):
        rngs = nnx.Rngs(seed)
        layers = (
            nnx.Linear(2, 2, rngs=rngs),
            nnx.BatchNorm(2, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        model = nnx.Sequential(*layers, nnx.Linear(2, 2, rngs=rngs))
        model.layers[3].kernel = model.layers[0].kernel
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(jnp.eye(2)).sum())(model))
        return bits(jax.tree.leaves((model, optimizer)))

    original, other = create(0), create(1)
    step(*original)
    elaunch.save(nnx.state(original) if as_state else original, tmp_path)
    if as_state:
        nnx.update(other, elaunch.load(tmp_path, nnx.state(other)))
    else:
        elaunch.load(tmp_path, other)
    assert step(*other) == step(*original)
