"""Hangs that must be ended and blamed, and healthy jobs that must not be taken for hung."""

from case import ON_GPU, blame, case, fired, incidents, recorded

from elaunch.protocol.entries import HangSuspected

STEP = "timeouts.step=15s"


def the_incident(run, kind, fault):
    """The one that ended an unchanged script. It must name rank 1, where the fault fired."""
    run.finish(1)
    assert (fired(run), blame(run)) == ([(fault, 1)], [(kind, [1])])
    return incidents(run)[0]


def waiting_line(incident):
    lines = [line for line in incident.details if line.startswith("rank 0 is waiting for it")]
    assert lines, incident.details
    return lines[0]


def assert_left_alone(run):
    assert (blame(run.finish()), recorded(run, HangSuspected)) == ([], [])


@case(limit=110)
def hung_kernel(launch):
    """Both ranks have queued the same all-reduce, and stand in the same line of Python."""
    run = launch.job("torch_training", ranks=2, settings=[STEP], STEPS=10, RANK_FAULTS="kernel 1 5")
    run.finish()
    assert [note["running"] for note in run.notes("kernel")] == [True]
    assert blame(run) == [("hang", [1])]
    assert [note["step"] for note in run.notes("end")] == [10, 10]


@case(limit=180)
def idle_rank(launch):
    """The background threads of NCCL and CUDA, and the rank that spins, must not pass for work."""
    run = launch.job("torch_training", ranks=2, STEPS=10, RANK_FAULTS="hang 1 5", NO_RECORDS=1)
    assert (fired(run.finish()), blame(run)) == ([("hang", 1)], [("hang", [1])])
    assert "the learned deadline" in incidents(run)[0].summary


@case()
def hang_in_all_reduce(launch):
    run = launch.job("collectives", "sums", ranks=2, settings=[STEP], RANK_FAULTS="hang 1 15")
    assert "all_reduce" in waiting_line(the_incident(run, "hang", "hang"))


@case()
def hang_within_the_scripts_timeout(launch):
    """elaunch's deadlines are left at 10 minutes and more; torch alone would take 20 s."""
    run = launch.job("collectives", "impatient", ranks=2, RANK_FAULTS="hang 1 15").finish(1)
    assert fired(run) == [("hang", 1)]
    assert blame(run) == [("hang", [1])], blame(run)


@case()
def hang_after_batched_sends(launch):
    run = launch.job("collectives", "batches", ranks=2, settings=[STEP], RANK_FAULTS="hang 1 15")
    assert "all_reduce" in waiting_line(the_incident(run, "hang", "hang"))


@case()
def hang_between_stages(launch):
    run = launch.job("collectives", "stages", ranks=2, settings=[STEP], RANK_FAULTS="hang 1 15")
    assert "recv from rank 1" in waiting_line(the_incident(run, "hang", "hang"))


@case()
def cycle_between_stages(launch):
    run = launch.job("collectives", "stages", ranks=2, settings=[STEP], RANK_FAULTS="swap 1 15")
    assert (fired(run.finish(1)), blame(run)) == ([("swap", 1)], [("hang", [0, 1])])
    assert "waited for each other in recv" in incidents(run)[0].summary


@case(each=["created", "connected"])
def hang_as_nccl_is(launch, stage):
    """Rank 1 never comes to the first collective, which has that left to do."""
    mode = {"created": "lazy", "connected": "sums"}[stage]
    settings = ["timeouts.first_step=20s"]
    run = launch.job("collectives", mode, ranks=2, settings=settings, RANK_FAULTS="hang 1 0")
    waiting_line(the_incident(run, "hang", "hang"))


@case()
def desync(launch):
    run = launch.job("collectives", "sums", ranks=2, RANK_FAULTS="astray 1 15")
    incident = the_incident(run, "desync", "astray")
    assert "broadcast" in incident.evidence


@case(limit=110)
def healthy_pipeline(launch):
    """NCCL's counter of collectives falls when the sends end, and stays low for two deadlines."""
    run = launch.job("collectives", "pipeline", ranks=2, settings=[STEP])
    assert_left_alone(run)
    assert [note["total"] for note in run.notes("end")] == [3, 3]


@case(limit=100)
def healthy_graph_replays(launch):
    run = launch.job("graphs", settings=["timeouts.step=10s"])
    assert_left_alone(run)
    (end,) = run.notes("end")
    assert end["counted"] == end["replays"] > 0


@case(limit=130)
def healthy_late_jax_rank(launch):
    """It is later than XLA's own timeouts of 30 and 40 s, and than `timeouts.stuck`."""
    run = launch.job("jax_script", "late", ranks=2, settings=["timeouts.stuck=10s"]).finish()
    assert blame(run) == []
    ends = {note["rank"]: note for note in run.notes("end")}
    assert (ends[0]["total"], ends[1]["total"]) == (3, 3)
    assert ends[0]["waited"] > 40
    if ON_GPU:
        assert "--xla_gpu_executable_terminate_timeout=" in ends[0]["flags"]
        assert "--xla_gpu_first_collective_call_terminate_timeout_seconds=" in ends[0]["flags"]
