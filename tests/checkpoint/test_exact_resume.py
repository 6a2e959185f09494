"""Ordinary one-rank scripts with awkward state end with the same bits, wherever they crash."""

import collections
import dataclasses
import fractions
import itertools
import types

import equinox
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torchmetrics
from flax import nnx
from jobs import Crash, job_at, run_with_crashes
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import elaunch
from compare import bits
from elaunch.frameworks.torch import gradients

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

STEPS = 12
SCRIPTS = {}


def script(function):
    """Register a function that runs a whole job, and returns what must be the same at its end."""

    def seeded(job):
        torch.manual_seed(0)
        return bits(function(job))

    SCRIPTS[function.__name__] = seeded
    return function


def loop(function):
    """Register a function that returns a tree, and a step that returns a result."""

    def whole(job):
        state, train = function()
        state = job.restore({**state, "results": []})
        for step in job.steps(STEPS):
            result = train(step)
            state["results"].append(result.tolist() if hasattr(result, "tolist") else result)
            job.commit(state)
        return state["results"]

    whole.__name__ = function.__name__
    return script(whole)


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Tanh(), nn.Linear(4, 1))


def batch(step):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(step))


def fit(model, optimizer, inputs):
    optimizer.zero_grad()
    loss = (model(inputs) - 1).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def trained(model, optimizer=None, **more):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.05)
    state = {"optimizer": optimizer, "model": model, **more}
    return state, lambda step: fit(model, optimizer, batch(step))


@script
def gradients_that_accumulate_after_a_zero_grad_before_the_loop(job):
    model, loose = mlp(), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.Adam([*model.parameters(), loose])
    state = job.restore({"model": model, "loose": loose, "optimizer": optimizer})
    optimizer.zero_grad()
    for step in job.steps(STEPS):
        (model(batch(step)) * loose).sum().backward()
        loose.requires_grad_(step < 8)
        if step % 4 == 3:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        job.commit(state)
    return [model.state_dict(), loose]


@loop
def gradients_of_zeros_that_keep_an_unused_layer_moving():
    model = mlp()
    state, _ = trained(model)

    def train(step):
        state["optimizer"].zero_grad(set_to_none=False)
        (model if step == 0 else model[0])(batch(step)).sum().backward()
        state["optimizer"].step()
        return model[-1].weight

    return state, train


@loop
def gradients_that_are_views_of_one_buffer():
    model, flat = nn.Linear(4, 1), torch.zeros(5)
    model.weight.grad, model.bias.grad = flat[:4].view(1, 4), flat[4:]
    state, _ = trained(model)

    def train(step):
        flat.zero_()
        model(batch(step)).square().sum().backward()
        flat.div_(flat.norm())
        state["optimizer"].step()
        return model.weight

    return state, train


@loop
def a_loss_scaler_that_skips_steps():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    state, _ = trained(model, scaler=scaler)

    def train(step):
        scaler.scale(model(batch(step)).sum() * (1e38 if step in (2, 6) else 1)).backward()
        if step % 2:
            scaler.step(state["optimizer"])
            scaler.update()
            state["optimizer"].zero_grad()
        return model[0].weight

    return state, train


@script
def modes_and_frozen_layers_that_the_script_sets_after_restore(job):
    model = mlp(nn.Dropout(0.5), nn.BatchNorm1d(4))
    state, train = trained(model)
    job.restore(state)
    model.train()
    model[0].requires_grad_(False)
    for step in job.steps(STEPS):
        if step == 1:
            model[2].eval()
        if step == 4:
            model[0].requires_grad_(True)
            model[-1].bias.requires_grad = False
        train(step)
        job.commit(state)
    return model.state_dict()


@script
def the_mode_of_an_nnx_module(job):
    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    _, total = job.restore((model, jnp.zeros(9)))
    model.train()
    for step in job.steps(STEPS):
        if step == 3:
            model.eval()
        total += model(jnp.arange(9.0))
        job.commit((model, total))
    return total


@loop
def metrics_in_a_collection_that_are_reset():
    kinds = [torchmetrics.MinMetric(), torchmetrics.MeanMetric(), torchmetrics.CatMetric()]
    kinds += [torchmetrics.RunningMean(3), torchmetrics.MinMaxMetric(torchmetrics.SumMetric())]
    metrics, best = torchmetrics.MetricCollection(kinds), torch.tensor(-torch.inf)

    def train(step):
        metrics.update(batch(step).sum())
        best.copy_(best.maximum(batch(step).sum()))
        values = [best.item(), *(each.tolist() for each in metrics.compute().values())]
        if step % 5 == 4:
            metrics.reset()
            best.fill_(-torch.inf)
        return values

    return {"metrics": metrics, "best": best}, train


@loop
def containers_that_the_script_knows_by_its_own_names():
    @dataclasses.dataclass
    class Totals:
        steps: int = 0

    seen, counts, window = [], collections.Counter(), collections.deque(maxlen=3)
    nested, totals, space = {"odd": set()}, Totals(), types.SimpleNamespace()

    def train(step):
        seen.append(batch(step))
        counts[step % 3] += 1
        window.append(step)
        nested["odd"].add(step % 2 and step)
        totals.steps += 1
        setattr(space, f"step{step}", step)
        parts = seen[len(seen) // 2].sum().item(), counts, window, sorted(nested["odd"])
        return repr([*parts, totals.steps, space])

    return {"all": (seen, counts, window, [nested], totals, space)}, train


@script
def a_default_dict_and_an_alias_that_appear(job):
    state = job.restore({"w": torch.zeros(2)})
    for step in job.steps(STEPS):
        if step == 0:
            state.update(history=collections.defaultdict(list), alias=state["w"])
        state["history"][step].append(state["w"].add_(1).sum().item())
        job.commit(state)
    return state


@script
def code_between_epochs_that_depends_on_what_it_changes(job):
    state = job.restore({"losses": [], "means": [], "patience": 3})
    for epoch in range(6):
        for step in job.steps(2 * epoch + 2):
            state["losses"].append(STEPS - step)
            job.commit(state)
        state["means"].append(sum(state["losses"]) / len(state["losses"]))
        state["losses"].clear()
        state["patience"] -= state["means"][-1] in state["means"][:-1]
        if not state["patience"]:
            break
    return state


@script
def copies_that_are_committed_in_place_of_the_scripts_own(job):
    counts, history = np.zeros(3), []
    job.restore({"counts": counts, "history": history})
    for step in job.steps(STEPS):
        counts += step
        history.append(step)
        job.commit({"counts": counts.copy(), "history": list(history)})
    return [counts, history]


@script
def initial_values_that_the_script_uses_again(job):
    anchor, zeros = {"w": jnp.ones(2)}, torch.zeros(2)
    state = job.restore({"params": anchor, "average": anchor, "a": zeros, "b": zeros})
    for step in job.steps(STEPS):
        w = state["params"]["w"] * 0.5 + anchor["w"] + step
        average = {"w": state["average"]["w"] + w}
        a = zeros if step == 9 else state["a"] + 1
        state = {"params": {"w": w}, "average": average, "a": a, "b": state["b"] - a}
        job.commit(state)
    return [state, anchor, zeros]


@loop
def a_generator_that_spawns_others():
    generator, seeds = np.random.default_rng(1), np.random.SeedSequence(2)

    def train(step):
        return [generator.spawn(1)[0].random(), np.random.default_rng(seeds.spawn(1)[0]).random()]

    return {"generator": generator, "seeds": seeds}, train


@loop
def a_loader_whose_iterators_draw_from_the_global_generator():
    model = mlp(nn.Dropout(0.5))
    loader = StatefulDataLoader(torch.cat([batch(0), batch(1)]), 3, shuffle=True)
    state, _ = trained(model, loader=loader)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return state, lambda step: fit(model, state["optimizer"], next(batches))


@script
def code_between_epochs(job):
    model = mlp(nn.Dropout(0.2))
    optimizer = torch.optim.Adam(model[-1].parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader = StatefulDataLoader(torch.cat([batch(0), batch(1)]), 3)
    tree = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    state = job.restore({**tree, "total": 0.0, "totals": []})
    for epoch in range(3):
        for _, inputs in zip(job.steps(4 * epoch + 4), loader, strict=False):
            state["total"] += fit(model, optimizer, inputs).item()
            job.commit(state)
        schedule.step()
        model[-1].weight.data *= 0.9
        state["totals"].append(state["total"])
        state["total"] = 0.0
        if epoch == 0:
            optimizer.add_param_group({"params": model[0].parameters()})
    return [model.state_dict(), state["totals"]]


@script
def an_optimizer_that_is_replaced_by_one_of_more_parameters(job):
    model = mlp()
    state = job.restore({"model": model, "optimizer": torch.optim.Adam(model[-1].parameters())})
    for step in job.steps(STEPS):
        if step == 3:
            state["optimizer"] = torch.optim.Adam(model.parameters(), lr=0.1)
        model.zero_grad()
        fit(model, state["optimizer"], batch(step))
        job.commit(state)
    return [model.state_dict(), state["optimizer"].state_dict()]


@loop
def observers_that_change_shape():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), *mlp())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return trained(quantization.prepare_qat(model))


@loop
def a_lazy_layer_that_first_runs_late():
    model = nn.Sequential(nn.Linear(4, 4), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
    state, _ = trained(model)
    return state, lambda step: fit(model if step > 3 else model[0], state["optimizer"], batch(step))


@loop
def buffers_that_appear_grow_and_go():
    model = mlp()
    model.register_buffer("early", torch.ones(1))
    model[0].register_buffer("late", None)
    state, fit_step = trained(model)

    def train(step):
        if step == 1:
            model[0].late = torch.zeros(0)
            model.register_buffer("new", torch.tensor(step))
        if step == 4:
            del model.early
            model[-1].weight.data = model[-1].weight.data.repeat(2, 1)
            model[-1].bias.data = model[-1].bias.data.repeat(2)
            state["optimizer"].state.clear()
        if step:
            model[0].late = torch.cat([model[0].late, fit_step(step).detach()[None]])
        return [each.tolist() for _, each in sorted(model.state_dict().items())]

    return state, train


@script
def dtypes_keys_and_shardings_that_change_in_jax(job):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
    by_rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    weights, adam = jax.device_put(jnp.ones(4, jnp.bfloat16), by_rows), optax.adam(0.1)
    state = job.restore({"w": weights, "adam": adam.init(weights), "warm": jnp.zeros(1)})
    for step in job.steps(STEPS):
        change, moments = adam.update(state["w"].astype(jnp.float32) * step, state["adam"])
        state = {**state, "w": optax.apply_updates(state["w"], change), "adam": moments}
        if step == 2:
            del state["warm"]
            state["best"] = state["w"]
        job.commit(state)
    return [sorted(state), jax.tree.leaves(state), state["best"].sharding == by_rows]


@loop
def sparse_momentum_and_sparse_tensors():
    model = nn.Sequential(nn.EmbeddingBag(9, 4, sparse=True), nn.Linear(4, 1))
    model.register_buffer("graph", torch.eye(4).to_sparse_csr())
    optimizer, visits = (
        torch.optim.SGD(model.parameters(), 0.05, 0.9),
        torch.zeros(STEPS).to_sparse(),
    )
    state, _ = trained(model, optimizer, visits=visits)

    def train(step):
        visits.add_(torch.eye(STEPS)[step].to_sparse())
        model.graph.values().mul_(0.9)
        loss = fit(model, optimizer, batch(step).abs().mul(4).long().clamp(max=8))
        return loss + visits.to_dense().sum() + model.graph.to_dense().sum()

    return state, train


@loop
def an_optimizer_whose_moments_are_tensor_subclasses():
    from torchao.optim import AdamW8bit

    model = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1))
    state, train = trained(model, AdamW8bit(model.parameters()))
    return state, torch.compiler.set_stance("force_eager")(train)


@script
def an_equinox_module_with_functions(job):
    layers = [equinox.nn.MLP(4, 1, 4, 1, key=jax.random.key(0)), equinox.nn.Lambda(jnp.tanh)]
    model = job.restore(equinox.nn.Sequential(layers))
    for _ in job.steps(STEPS):
        changes = equinox.filter_grad(lambda model: model(jnp.ones(4))[0])(model)
        model = equinox.apply_updates(model, changes)
        job.commit(model)
    return model(jnp.ones(4))


@loop
def a_grain_iterator():
    batches = iter(grain.MapDataset.range(10).shuffle(seed=1).repeat().batch(3))
    return {"data": elaunch.PerRank(batches)}, lambda step: next(batches)


class Odometer:
    def __init__(self):
        self.distance = 0


class Ratio(fractions.Fraction):
    pass


elaunch.register_type(Odometer, vars, set_state=lambda it, state: vars(it).update(state))
elaunch.register_type(Ratio, str, from_state=Ratio)


@loop
def registered_types():
    odometer, ratios = Odometer(), []

    def train(step):
        odometer.distance += step
        ratios.append(Ratio(odometer.distance, 7))
        return repr(ratios)

    return {"odometer": odometer, "ratios": ratios}, train


LONG = ("equinox", "grain", "moments_are_tensor_subclasses")
CASES = [
    pytest.param(name, marks=[pytest.mark.drill] * any(word in name for word in LONG))
    for name in SCRIPTS
]


@pytest.mark.parametrize("name", CASES)
def test_it_ends_with_the_same_bits(tmp_path, name, capsys):
    expected = run_with_crashes(SCRIPTS[name], tmp_path / "undisturbed", [])
    assert run_with_crashes(SCRIPTS[name], tmp_path / "often", range(1, STEPS)) == expected
    assert run_with_crashes(SCRIPTS[name], tmp_path / "once", [7]) == expected
    output = capsys.readouterr().err
    assert output.count("resumed from step") == STEPS
    assert "warning" not in output


def run(job, state, train=lambda step: None, steps=4):
    state = job.restore(state)
    for step in job.steps(steps):
        train(step)
        job.commit(state)
    return state


def test_gradients_that_have_been_applied_are_not_stored(tmp_path):
    run(job_at(tmp_path), *trained(mlp()))
    manifest = (tmp_path / "step-00000004/manifest.json").read_text()
    assert "gradients/" not in manifest


def test_a_rollback_does_not_bring_back_gradients_that_are_not_finite(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(gradients, "_scalers", set())  # Other tests' scalers may still be alive.
    first, second = mlp(), mlp()
    run(job_at(tmp_path), first, lambda step: (first(batch(step)) * torch.nan).sum().backward())
    run(job_at(tmp_path), second)
    assert not second[0].weight.grad.any()
    assert "gradients were not finite" in capsys.readouterr().err


def test_a_plain_load_leaves_the_mode_and_the_gradients_alone(tmp_path):
    model = mlp()
    run(job_at(tmp_path), model, lambda step: model(batch(step)).sum().backward())
    loaded = elaunch.load(tmp_path, mlp().eval())
    assert (loaded.training, loaded[0].weight.grad) == (False, None)
    assert bits(elaunch.load(tmp_path)) == bits(dict(model.state_dict()))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: nn.Sequential(nn.LazyLinear(3), nn.Linear(2, 2)),
            r"1.weight: stored float32\[1, 2",
        ),
        (lambda: nn.Sequential(nn.LazyLinear(5), nn.Linear(2, 1)), "0.weight has 2 outputs"),
        (lambda: nn.Sequential(nn.LazyLinear(2)), "extra in the checkpoint"),
        (lambda: nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 1).half()), "wanted float16"),
    ],
)
def test_another_models_checkpoint_is_still_refused(tmp_path, other, message):
    run(job_at(tmp_path), *trained(nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 1))))
    with pytest.raises(elaunch.StateMismatch, match=message):
        run(job_at(tmp_path), *trained(other()))


def test_a_sparse_tensor_of_another_shape_is_refused(tmp_path):
    elaunch.save(torch.eye(3).to_sparse(), tmp_path)
    with pytest.raises(elaunch.StateMismatch, match=r"stored sparse \[3, 3\], wanted \[4, 4\]"):
        elaunch.load(tmp_path, torch.eye(4).to_sparse())


def test_an_optimizer_of_fewer_parameters_is_not_taken_for_one_that_grew(tmp_path):
    run(job_at(tmp_path), *trained(mlp()))
    model = mlp()
    with pytest.raises(elaunch.StateMismatch, match=r"sizes \[4\], wanted \[2\]; model/0.weight"):
        run(job_at(tmp_path), *trained(model, torch.optim.AdamW(model[-1].parameters())))


def add_layer(state):
    state["model"].append(nn.Linear(1, 1))


def add_object(state):
    state["average"] = mlp()


def add_record(state):
    state["log"].append(types.SimpleNamespace(loss=1))


def add_outside_parameter(state):
    state["optimizer"].add_param_group({"params": [nn.Parameter(torch.ones(1))]})


def switch_optimizer(state):
    state["optimizer"] = torch.optim.SGD(state["model"].parameters())


def quantize(state):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(state["model"], Int8WeightOnlyConfig())


def drop_object(state):
    del state["optimizer"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_layer, "model could not be resumed: its parameter 3.bias was added"),
        (add_object, "average could not be resumed: it is a module that job.restore did not"),
        (add_record, "log/0 could not be resumed: it is a SimpleNamespace"),
        (add_outside_parameter, "optimizer/state/4 could not be resumed: it is a parameter from"),
        (
            switch_optimizer,
            "optimizer could not be resumed: its class has changed from AdamW to SGD",
        ),
        (quantize, "model could not be resumed: its parameter 0.weight changed its class"),
        (drop_object, "optimizer could not be resumed: job.restore got a AdamW"),
    ],
)
def test_the_first_commit_that_could_not_be_resumed_says_so(tmp_path, capsys, change, message):
    state, _ = trained(mlp(), log=[])
    with pytest.raises(Crash):
        run(job_at(tmp_path, crash_at=3, every=1), state, lambda step: step == 1 and change(state))
    assert capsys.readouterr().err.count(message) == 1
    if change is not add_record:
        with pytest.raises(elaunch.StateMismatch):
            run(job_at(tmp_path), trained(mlp(), log=[])[0])


@pytest.mark.parametrize("in_place", [True, False])
def test_jax_code_between_epochs_is_undone_or_else_warned_about(tmp_path, capsys, in_place):
    def epochs(job):
        state = job.restore({"w": jnp.ones(2), "rate": jnp.ones(())})
        for epoch in range(3):
            for _ in job.steps(2 * epoch + 2):
                state = {**state, "w": state["w"] + state["rate"]}
                job.commit(state)
            if in_place:
                state["rate"] *= 0.5
            else:
                state = {**state, "rate": state["rate"] * 0.5}
        return bits(state)

    expected = run_with_crashes(epochs, tmp_path / "undisturbed", [])
    assert ("replaces its state between" in capsys.readouterr().err) != in_place
    assert (run_with_crashes(epochs, tmp_path / "crashed", [5]) == expected) == in_place


def test_a_function_that_differs_from_the_stored_one_is_refused(tmp_path):
    elaunch.save(equinox.nn.Lambda(jnp.tanh), tmp_path)
    assert elaunch.load(tmp_path) == {"fn": None}
    with pytest.raises(elaunch.StateMismatch, match="fn: stored the function tanh, wanted sin"):
        elaunch.load(tmp_path, equinox.nn.Lambda(jnp.sin))


def test_a_type_needs_one_way_back_and_a_name_of_its_own():
    with pytest.raises(TypeError, match="either set_state or from_state"):
        elaunch.register_type(Odometer, vars)
    with pytest.raises(ValueError, match="already registered as 'Ratio'"):
        elaunch.register_type(type("Other", (), {}), str, from_state=str, name="Ratio")
