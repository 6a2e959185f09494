"""The loop's semantics, in one process with no launcher."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import elaunch
from elaunch.checkpoint.finite import NonFiniteValue
from elaunch.checkpoint.group import Group
from elaunch.protocol.events import MetricsReport
from elaunch.worker.finite_check import FiniteCheck
from elaunch.worker.link import this_rank
from elaunch.worker.metrics import MetricSampler


@pytest.fixture
def new_job(tmp_path, monkeypatch):
    monkeypatch.setenv("ELAUNCH_CHECKPOINT_URL", str(tmp_path))

    def restored():
        job = elaunch.init("jax")
        return job, job.restore({"count": np.zeros(1)})

    return restored


def stored(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("*/manifest.json"))


def count(job, state, steps):
    done = []
    for step in steps:
        done.append(step)
        state["count"] += 1
        job.commit(state)
    return done


def test_with_no_url_nothing_is_stored_and_it_says_so(capsys):
    job, state = elaunch.init("jax"), {"count": 0}
    assert job.restore(state) is state
    assert count(job, state, job.steps(3)) == [0, 1, 2]
    assert "no checkpoints are stored" in capsys.readouterr().err
    assert (job.rank, job.world_size, job.step, list(job.shard(3))) == (0, 1, 3, [0, 1, 2])


def test_a_finished_run_says_so_and_more_steps_extend_it(new_job, tmp_path, capsys):
    for total, expected in [(3, [0, 1, 2]), (3, []), (5, [3, 4])]:
        job, state = new_job()
        assert len(job.steps(total)) == len(expected)
        assert count(job, state, job.steps(total)) == expected
    assert capsys.readouterr().err.count("already finished at step 3") == 1
    assert (stored(tmp_path), state["count"]) == ([3, 5], 5)


class Bar:
    """Wraps an iterable and keeps hold of it, as a progress bar does."""

    def __init__(self, iterable):
        self.iterable = iterable

    def __iter__(self):
        yield from self.iterable


@pytest.mark.parametrize("wrap", [lambda steps: steps, Bar])
def test_a_break_finishes_the_run_at_its_last_commit(new_job, tmp_path, wrap):
    job, state = new_job()
    steps = wrap(job.steps(100))
    for step in steps:
        if step == 4:
            break
        job.commit(state)
    assert stored(tmp_path) == [4]
    job, state = new_job()
    assert count(job, state, job.steps(100)) == []
    job, state = new_job()
    assert count(job, state, job.steps(101))[0] == 4


def test_a_break_after_the_last_commit_was_donated_warns(new_job, tmp_path, capsys):
    job, _ = new_job()
    advance, state = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(4)
    for step in job.steps(100):
        state = advance(state)
        if step == 2:
            break
        job.commit(state)
    assert "call job.commit just before the `break`" in capsys.readouterr().err
    assert stored(tmp_path) == []


def test_an_exception_is_no_break_and_stores_nothing(new_job, tmp_path):
    job, state = new_job()

    def train():
        for step in job.steps(100):
            state["count"] += 1 // (4 - step)
            job.commit(state)

    with pytest.raises(ZeroDivisionError):
        train()
    assert (job.step, stored(tmp_path)) == (4, [])


def test_an_epoch_loop_can_draw_on_the_same_steps(new_job, tmp_path):
    job, state = new_job()
    steps, seen = job.steps(6), []
    for _ in range(2):
        for _, step in zip(range(3), steps, strict=False):
            seen.append(step)
            job.commit(state)
    assert (seen, stored(tmp_path)) == (list(range(6)), [6])


def test_save_and_stop_act_at_the_next_commit(new_job, tmp_path):
    job, state = new_job()
    for step in job.steps(None):
        if step == 1:
            job.save()
            continue
        if step == 5:
            job.stop()
        job.commit(state)
    assert (job.step, stored(tmp_path)) == (6, [3, 6])


def test_the_rng_state_is_restored_just_before_the_first_step(new_job):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    job, state = new_job()
    count(job, state, job.steps(1))
    expected = draws()
    job, _ = new_job()
    assert draws() != expected
    assert next(iter(job.steps(2))) == 1
    assert draws() == expected


def test_a_save_asked_for_before_the_first_commit_waits_for_it(new_job, tmp_path):
    job, state = new_job()
    job.save()
    for step in job.steps(5):
        if step > 1:
            job.commit(state)
    assert stored(tmp_path) == [3, 5]


@pytest.mark.parametrize("stored_at", [4, 5])
def test_a_loop_for_each_epoch_resumes_its_rng_state(new_job, stored_at):
    def train(last_step):
        (job, state), draws = new_job(), {}
        random.seed(0)
        for epoch in range(3):
            random.random()
            for step in job.steps(min(2 * epoch + 2, last_step)):
                draws[step] = random.random()
                job.commit(state)
            if 2 * epoch + 2 >= last_step:
                return draws
        raise AssertionError

    random.seed(0)
    undisturbed = [random.random() for _ in range(9)][-1]
    train(stored_at)
    assert train(6)[5] == undisturbed


def test_a_script_that_forgets_to_restore_does_not_start_over(new_job):
    job, state = new_job()
    count(job, state, job.steps(1))
    with pytest.raises(elaunch.UsageError, match=r"job\.restore"):
        next(iter(elaunch.init("jax").steps(2)))


def test_committing_the_old_jax_tree_is_pointed_out(capsys):
    for stale in (False, True):
        job, state = elaunch.init("jax"), {"w": jnp.zeros(2), 0: 1}
        for _ in job.steps(3):
            job.commit(state if stale else {"w": state["w"] + 1})
        assert capsys.readouterr().err.count("same JAX arrays") == stale


def test_misuse_is_explained(new_job):
    job, state = new_job()
    with pytest.raises(elaunch.UsageError, match="once per step"):
        job.commit(state)
    with pytest.raises(elaunch.UsageError, match="whole number"):
        job.steps(1e4)
    with pytest.raises(elaunch.UsageError, match="not a duration"):
        job.phase("eval", timeout="soon")
    with pytest.raises(elaunch.UsageError, match='"torch" or "jax"'):
        elaunch.init("pytorch")
    steps = iter(job.steps(2))
    next(steps)
    with pytest.raises(elaunch.UsageError, match=r"loss is of shape \[2\]"):
        job.commit(state, loss=torch.ones(2))


def test_metrics_never_wait_for_the_device():
    class Link(list):
        send = list.append

    sent = Link()
    meter, loss = MetricSampler(sent), jnp.float32(2)
    ready = False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(loss), "is_ready", lambda _: ready)  # a device that lags behind
        meter.offer(1, 9, {"loss": loss, "rate": torch.tensor(0.5, requires_grad=True)})
        assert sent == []
        ready = True
        meter.offer(2, 9, {"loss": loss, "rate": 0.0})
    assert sent[0] == MetricsReport(1, 9, {"loss": 2.0, "rate": 0.5})


def test_each_slow_step_is_sent_under_its_own_number_while_the_device_lags(monkeypatch):
    class Link(list):
        send = list.append

    sent, losses = Link(), [jnp.float32(step) for step in range(7)]
    meter, done = MetricSampler(sent), 0
    monkeypatch.setattr("elaunch.worker.metrics._INTERVAL", 0)
    monkeypatch.setattr(type(losses[0]), "is_ready", lambda loss: float(loss) <= done)
    for step in range(1, 7):
        done = step - 3 if step < 6 else step
        meter.offer(step, 6, {"loss": losses[step], **({"eval": 1.0} if step == 2 else {})})
    assert [(it.step, it.metrics["loss"]) for it in sent] == [(step, step) for step in range(1, 7)]
    assert [it.step for it in sent if "eval" in it.metrics] == [2]


def test_the_last_steps_metrics_are_sent_however_soon_they_come():
    class Link(list):
        send = list.append

    sent = Link()
    meter, loss = MetricSampler(sent), jnp.float32(2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(loss), "is_ready", lambda _: False)
        meter.offer(8, 9, {"loss": 3.0})
        meter.offer(9, 9, {"loss": loss})
    assert sent == [MetricsReport(8, 9, {"loss": 3.0}), MetricsReport(9, 9, {"loss": 2.0})]


@pytest.mark.parametrize("ending", ["total", "stop", "break"])
def test_the_last_steps_metrics_are_sent_once_however_the_loop_ends(new_job, monkeypatch, ending):
    (job, state), sent = new_job(), []
    monkeypatch.setattr(type(this_rank()), "send", lambda _, message: sent.append(message))
    monkeypatch.setattr("elaunch.worker.metrics._INTERVAL", 1e9)
    for step in job.steps(5 if ending == "total" else None):
        if (ending, step) == ("stop", 4):
            job.stop()
        job.commit(state, loss=float(step))
        if (ending, step) == ("break", 4):
            break
    measured = [(each.step, each.metrics) for each in sent if isinstance(each, MetricsReport)]
    assert measured == [(1, {"loss": 0.0}), (job.step, {"loss": job.step - 1.0})]


def test_pinned_buckets_still_overlap_with_backward():
    elaunch.init("torch")
    try:
        net = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(4)))
        model = torch.nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.25)
        order = []

        def reduce(_, bucket):
            order.append("reduce")
            done = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

        model.register_comm_hook(None, reduce)
        for layer in net:
            layer.weight.register_hook(lambda _: order.append("gradient"))
        for _ in range(2):
            model(torch.ones(1, 256)).sum().backward()
        assert order == ["gradient", "reduce"] * 8
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf])
def test_only_the_infinities_of_the_first_commit_are_allowed_after_a_resume_too(
    new_job, tmp_path, bad
):
    def run(total, weights):
        job = elaunch.init("jax")
        state = job.restore({"mask": jnp.full(2, -jnp.inf), "weights": jnp.ones(2, jnp.bfloat16)})
        for _ in job.steps(total):
            state = state | {"weights": jnp.full(2, weights, jnp.bfloat16)}
            job.commit(state, loss=jnp.float32(jnp.nan))

    run(2, 1.0)
    run(3, 2.0)
    with pytest.raises(elaunch.NonFinite, match="in weights"):
        run(4, bad)
    assert stored(tmp_path) == [2, 3]


def test_a_path_can_be_allowed_to_hold_nan():
    check = FiniteCheck(Group(), this_rank(), ("model/cache", "*/history"))
    check.validate(
        [{"model/cache/0": NonFiniteValue.NAN, "eval/history@rank0": NonFiniteValue.NAN}]
    )
    with pytest.raises(elaunch.NonFinite, match="model/cached"):
        check.validate([{"model/cached": NonFiniteValue.NAN}])
