"""What `accelerator.prepare` returns is stored just like the objects that it wraps."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from jobs import job_at, run_with_crashes


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}


def train(job, **options):
    plain = build()
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", **options)
    accelerator.scaler = plain["scaler"]  # Accelerate makes one only on a GPU.
    state = job.restore(dict(zip(plain, accelerator.prepare(*plain.values()), strict=True)))
    for step in job.steps(7):
        loss = state["model"](torch.randn(8, 4)).square().mean()
        accelerator.backward(loss * (float("inf") if step == 2 else 1))
        state["optimizer"].step()
        state["schedule"].step()
        state["optimizer"].zero_grad()
        job.commit(state)
    return {key: each.state_dict() for key, each in plain.items()}


def require_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"dynamo_backend": "eager"}], ids=["autocast", "compiled"])
def test_wrappers_resume_exactly_and_load_into_what_they_wrap(tmp_path, capfd, options):
    expected = train(job_at(tmp_path / "whole"), **options)
    assert expected["schedule"]["last_epoch"] == 6  # The scaler has skipped a step.
    resumed = run_with_crashes(lambda job: train(job, **options), tmp_path / "run", [1, 3, 4])
    require_equal(resumed, expected)
    assert "could not be resumed" not in capfd.readouterr().err

    plain = job_at(tmp_path / "run").restore(build())
    require_equal({key: each.state_dict() for key, each in plain.items()}, expected)
