"""An attempt that stands still: when it is killed, when it is not, and who is named."""

import pytest
from scene import PEER, Scene, looping

from elaunch.protocol import commands, entries, events
from elaunch.protocol.diagnostics import (
    Collective,
    Frame,
    FrameTag,
    LogMatch,
    ProcessStacks,
    RankInspection,
    ThreadStack,
)
from elaunch.protocol.events import RankStatus, Stage

RUNNING = RankStatus(Stage.JOINED, active=True, stepping=True)
REDUCE = Collective("all_reduce", "gloo:0", 7, "Float[20]", size="20")
FATAL = LogMatch(1, "device-error", "CUDA_ERROR_LAUNCH_FAILED", 0.0)
STUCK = LogMatch(1, "xla-rendezvous", "and may be stuck", 1.0)
ALL_JOINED = LogMatch(1, "xla-waiting", "All 8 threads joined the rendezvous", 1.0)


def unchanged(**more):
    return RankStatus(Stage.JOINED, **{"active": True, "stepping": True} | more)


def found(rank, function="train", waits_in=None, state="", **more):
    thread = ThreadStack("MainThread", (Frame(function, "/home/me/train.py", 9),))
    return RankInspection(
        rank, (ProcessStacks(rank, "python", state, (thread,)),), False, waits_in, **more
    )


def stalled(*waits, at=RUNNING, log_matches=(), **settings):
    """One rank for each of `waits`: the collective that it is in, or None."""
    scene = Scene(nodes=len(waits) // 2, **{"every": 5, "max_restarts": 1} | settings)
    positions = at if isinstance(at, list) else [at] * len(waits)
    scene.stand(*positions, log_matches=log_matches)
    scene.inspections = {
        rank: found(rank, "train" if wait else "load_batch", wait, collectives=6 + bool(wait))
        for rank, wait in enumerate(waits)
    }
    return scene


def test_the_rank_that_is_behind_is_warned_of_early_and_killed_at_the_deadline():
    scene = stalled(REDUCE, REDUCE, None, REDUCE)
    assert scene.killed_after(12) is None
    assert [each.incident.ranks for each in scene.all(entries.HangSuspected)] == [[2]]
    assert scene.killed_after(600) == 589
    assert scene.blame() == [("hang", [2])]
    assert "rank 2 on host1 hung in load_batch (train.py:9) for 10m" in scene.incident.summary
    assert "ranks 0-1, 3 are waiting for it in all_reduce #7" in scene.incident.details[0]
    assert scene.incident.evidence.count("train (/home/me/train.py:9)") == 1
    assert len(scene.all(entries.HangSuspected)) < 6


@pytest.mark.parametrize(
    ("at", "waits", "settings", "seconds"),
    [
        (RUNNING, None, {}, None),
        (RUNNING, None, {"step": 30}, 31),
        (unchanged(group_timeout=900), REDUCE, {}, 901),
        (unchanged(group_timeout=900), REDUCE, {"step": 30}, 31),
        (unchanged(stepping=False), REDUCE, {"step": 30}, 1801),
        (unchanged(compiling=True), REDUCE, {"step": 30}, 1801),
        (RankStatus(), None, {"step": 30, "first_step": 30}, None),
        (RUNNING, REDUCE, {"step": 30, "on_expiry": "warn"}, None),
        (RankStatus(Stage.AFTER_LOOP, 9, True), None, {"step": 30}, None),
        (RankStatus(Stage.AFTER_LOOP, 9, True), REDUCE, {"step": 30}, 31),
        (RankStatus(Stage.RENDEZVOUS, timeout=900), None, {"rendezvous": 30}, 31),
    ],
)
def test_which_deadline_kills(at, waits, settings, seconds):
    assert stalled(waits, None, at=at, **settings).killed_after(2000) == seconds


def test_warn_only_says_that_the_deadline_has_passed_and_that_the_rank_came_back():
    scene = stalled(REDUCE, None, step=30, on_expiry="warn")
    scene.killed_after(100)
    assert sum("timeouts.step" in s.incident.summary for s in scene.all(entries.HangSuspected)) == 1
    scene.stand(RUNNING, RUNNING)
    assert scene.all(entries.HangResolved) == [entries.HangResolved(100)]


@pytest.mark.parametrize(("at", "killed"), [(RUNNING, False), (looping(3), True)])
def test_forward_calls_hold_off_a_chosen_deadline_only_for_a_script_with_no_phases(at, killed):
    scene = stalled(REDUCE, None, at=at, step=30)
    for _ in range(20):
        scene.wait(5)
        scene.stand(at, at, moved=False)
    assert bool(scene.all(commands.Kill)) == killed


def test_slow_steps_raise_the_time_to_suspicion():
    scene = stalled(REDUCE, None)
    for pause in (1, 9, 25, 70, 200):
        scene.killed_after(pause)
        scene.stand(RUNNING, RUNNING)
    assert scene.all(entries.HangSuspected) == []


@pytest.mark.parametrize(("on_expiry", "seconds"), [("kill", 10), ("warn", None)])
def test_a_rank_that_stays_stopped_is_proof(on_expiry, seconds):
    scene = stalled(REDUCE, REDUCE, at=[unchanged(stopped=True), RUNNING], on_expiry=on_expiry)
    assert scene.killed_after(60) == seconds
    assert scene.blame() == [("hang", [0])] * bool(seconds)


def test_a_rank_in_disk_wait_is_named_even_if_it_was_last_seen_in_a_collective():
    scene = stalled(REDUCE, REDUCE, step=20)
    scene.inspections[1] = found(1, waits_in=REDUCE, state="in disk wait")
    assert scene.killed_after(60) == 21
    assert scene.blame() == [("hang", [1])]
    assert "rank 1 is in disk wait" in scene.incident.details


@pytest.mark.parametrize(
    ("waits", "culprits"),
    [
        ([REDUCE, REDUCE, Collective("broadcast", "gloo:0", 7), REDUCE], [2]),
        ([REDUCE, Collective("all_reduce", "gloo:0", 7, "Float[3]", usual=False, size="3")], [1]),
        ([REDUCE, Collective("broadcast", "gloo:0", 7)], []),
    ],
)
def test_different_operations_at_one_place_are_proof_even_in_warn_only(waits, culprits):
    scene = stalled(*waits, on_expiry="warn")
    assert scene.killed_after(60) == 10
    assert scene.blame() == [("desync", culprits)]


@pytest.mark.parametrize(
    "other",
    [
        Collective("broadcast", "gloo:1", 7),
        Collective("send", "", 7),
        Collective("all_reduce", "gloo:0", 7, "Float[4, 5]", size="20"),
    ],
)
def test_different_operations_in_different_places_are_not(other):
    assert stalled(REDUCE, other).killed_after(500) is None


def test_only_members_of_the_waiting_group_are_blamed():
    pair = Collective("all_reduce", "gloo:1", 3, members=(0, 3))
    scene = stalled(pair, None, None, None, step=20)
    scene.killed_after(60)
    assert scene.blame() == [("hang", [3])]


def test_when_the_evidence_does_not_decide_it_says_so():
    scene = stalled(REDUCE, REDUCE, step=20)
    scene.killed_after(60)
    assert scene.blame() == [("hang", [])]
    assert "does not single out" in scene.incident.evidence


def test_when_all_wait_the_rank_with_another_program_is_named():
    scene = stalled(*[Collective("jit_train", "", 5)] * 4, step=20)
    for rank in range(4):
        scene.says(rank, events.RankFacts({"compiled program jit_train (1)": f"#{rank == 2}"}))
    scene.killed_after(60)
    assert scene.blame() == [("hang", [2])]
    assert "#True on rank 2; #False on ranks 0-1, 3" in scene.warnings()[0]


def test_a_variable_that_only_some_ranks_have_is_a_difference():
    scene = Scene()
    scene.says(0, events.RankFacts({"Python": "3.11", "NCCL_ALGO": "Tree"}))
    assert scene.warnings() == []
    scene.says(1, events.RankFacts({"Python": "3.11"}))
    assert scene.warnings() == ["ranks differ in NCCL_ALGO: Tree on rank 0; unset on rank 1"]


@pytest.mark.parametrize(
    ("waits", "log_match", "seconds", "blame"),
    [
        ([REDUCE, None], FATAL, 10, ("device", [1])),
        ([REDUCE, REDUCE], FATAL, 10, ("device", [1])),
        ([None, REDUCE], FATAL, 601, ("hang", [0])),
        ([REDUCE, None], LogMatch(1, "device-error", "", 0.0, doubted=True), 601, ("device", [1])),
        ([REDUCE, None], LogMatch(1, "full-disk", "", 0.0), 601, ("hang", [1])),
        ([None, None], STUCK, 120, ("rendezvous", [1])),
        ([REDUCE, REDUCE], STUCK, 120, ("rendezvous", [1])),
        ([None, REDUCE], STUCK, 601, ("hang", [0])),
        ([None, None], ALL_JOINED, 601, ("hang", [0])),
        ([REDUCE, REDUCE], ALL_JOINED, 601, ("hang", [])),
    ],
)
def test_what_a_logged_line_proves(waits, log_match, seconds, blame):
    scene = stalled(*waits, log_matches=[log_match])
    assert (scene.killed_after(700), scene.blame()) == (seconds, [blame])


@pytest.mark.parametrize("log_match", [STUCK, ALL_JOINED])
def test_xlas_warning_is_no_reason_to_kill_a_host_that_is_only_late(log_match):
    first_step = unchanged(stepping=False)
    scene = stalled(None, REDUCE, at=first_step, log_matches=[log_match])
    assert scene.killed_after(900) is None
    assert scene.all(entries.HangSuspected)[0].incident.ranks == [0]


def test_xlas_warning_is_no_reason_to_kill_a_compile():
    scene = stalled(None, None, at=[unchanged(compiling=True), RUNNING], log_matches=[STUCK])
    assert scene.killed_after(1700) is None


def test_a_device_error_is_blamed_for_the_abort_that_follows_on_another_rank():
    scene = Scene()
    warned = LogMatch(0, "xla-rendezvous", "threads to join the rendezvous", 1.0)
    scene.exits(0, -6, time=2.0, log_matches=(warned,))
    scene.exits(1, -9, time=2.1, by_us=True, log_matches=(FATAL,))
    scene.clears()
    assert scene.blame() == [("device", [1])]
    assert "device memory" in scene.incident.advice[0]


@pytest.mark.parametrize(("its_collectives", "seconds"), [(6, 10), (7, 601)])
def test_a_rank_that_has_ended_is_proof_only_if_it_never_did_its_part(its_collectives, seconds):
    scene = stalled(REDUCE, None)
    scene.exits(1, 0, at=RUNNING, collectives=its_collectives)
    assert (scene.killed_after(700), scene.blame()) == (seconds, [("silent-exit", [1])])


def test_a_device_error_that_python_ran_past_is_blamed_for_the_warning_that_follows():
    passed = LogMatch(1, "device-error", "CUDA_ERROR_LAUNCH_FAILED", 0.0, passed=True)
    scene = stalled(None, None, log_matches=[passed, STUCK])
    assert (scene.killed_after(700), scene.blame()) == (120, [("device", [1])])
    assert passed.line in scene.incident.evidence
    assert stalled(None, None, log_matches=[passed]).killed_after(700) is None


def test_an_exit_handler_that_others_wait_for_has_until_the_deadline():
    scene = stalled(REDUCE, None, at=unchanged(returned=True))
    assert (scene.killed_after(700), scene.blame()) == (601, [("hang", [1])])


def test_work_inside_torchs_own_functions_is_no_waiting():
    scene = stalled(None, None)
    frame = Frame("_tensor_to_object", "/lib/torch/distributed/distributed_c10d.py", 1)
    scene.inspections[0] = RankInspection(
        0, (ProcessStacks(1, "python", "", (ThreadStack("", (frame,)),)),)
    )
    scene.exits(1, 0, at=RUNNING)
    assert scene.killed_after(700) is None


def test_ranks_may_finish_at_different_times():
    scene = stalled(None, None)
    scene.exits(1, 0, at=unchanged(returned=True, done=True))
    assert scene.killed_after(2000) is None
    scene.exits(0, 0, at=RUNNING)
    scene.clears()
    assert (scene.all(entries.Ended)[0].state, scene.all(entries.HangSuspected)) == ("finished", [])


def test_victims_do_not_wait_for_a_culprit_that_has_left():
    scene = stalled(None, None, None, None)
    scene.exits(3, 0, at=RUNNING)
    scene.says(0, events.ExceptionReport(1.0, PEER, ""))
    assert (scene.killed_after(30), scene.blame()) == (0, [("silent-exit", [3])])


def test_a_rank_that_lingers_after_sys_exit_is_killed():
    scene = stalled(None, None)
    scene.says(1, events.ExitCalled(0.0, 3))
    assert (scene.killed_after(30), scene.blame()) == (5, [("crash", [1])])
    assert "sys.exit(3)" in scene.incident.summary


def test_time_in_which_an_agent_is_silent_does_not_count():
    scene = stalled(REDUCE, None, step=8)
    for _ in range(400):
        scene.now += 0.25
        scene.tell(events.Tick())
    assert scene.killed_after(30) == 8


def test_an_inspection_that_progress_overtook_kills_nobody():
    scene = stalled(REDUCE, Collective("broadcast", "gloo:0", 7), step=10)
    answer, scene.inspect = scene.inspect, lambda *_: None
    scene.wait(11)
    scene.stand(RUNNING, RUNNING)
    answer(0, scene.all(commands.Inspect)[0])
    assert not scene.all(commands.Kill)


def test_a_stuck_rendezvous_says_who_came_to_which_address_and_where_the_rest_are():
    arrived = RankStatus(Stage.RENDEZVOUS)
    scene = stalled(None, None, None, None, at=[arrived, arrived, RankStatus(), arrived])
    for rank in (0, 1, 3):
        scene.says(rank, events.RendezvousEntered("head:29500"))
    assert scene.killed_after(400) == 301
    assert scene.blame() == [("rendezvous", [2])]
    assert scene.incident.details[:2] == (
        "ranks 0-1, 3 arrived, at head:29500",
        "rank 2 is in load_batch (train.py:9)",
    )


@pytest.mark.parametrize(("oom_kills", "kind"), [(0, "crash"), (1, "oom")])
def test_sigkill_is_the_oom_killers_only_if_the_kernel_counted_one(oom_kills, kind):
    scene = Scene()
    scene.exits(1, -9)
    scene.tell(events.NodeDiagnostics(0, 0, ["free: 1 MiB"], [], oom_kills))
    scene.clears()
    assert scene.blame() == [(kind, [1])]
    assert "host0: free: 1 MiB" in scene.incident.evidence


@pytest.mark.parametrize(
    ("message", "kind", "cause"),
    [
        ("RuntimeError: CUDA error: device-side assert triggered", "device", "device-assert"),
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate", "oom", "device-out-of-memory"),
        ("JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while", "oom", "device-out-of-memory"),
        ("DistBackendError: NCCL error in: NCCLUtils.cpp:77", "crash", "nccl"),
        ("OSError: [Errno 28] No space left on device", "crash", "full-disk"),
        ("RuntimeError: unable to write to file </torch_1_2>", "crash", "full-shared-memory"),
    ],
)
def test_an_exception_of_a_known_cause_gets_its_kind(message, kind, cause):
    scene = Scene()
    scene.says(1, events.ExceptionReport(0.0, message, ""))
    scene.exits(1, 1)
    scene.clears()
    assert (scene.incident.kind, scene.incident.causes[0]) == (kind, cause)


def test_a_rank_that_will_not_die_is_warned_of():
    scene = stalled(None, None)
    scene.exits(0, 1)
    scene.killed_after(12)
    assert "rank 1 on host0 did not die" in scene.warnings()[0]


def test_ranks_that_wait_for_rank_0_to_restore_are_in_their_first_step():
    restoring = RankStatus(Stage.JOINED, uses_api=True, phase=events.RESTORING, timeout=1800)
    scene = stalled(None, REDUCE, at=[restoring, looping(500)], step=20, first_step=90)
    assert scene.killed_after(100) == 91
    assert scene.blame() == [("hang", [0])]


@pytest.mark.parametrize(
    ("stage", "step", "seconds", "blame"),
    [
        (Stage.LEFT_LOOP, 39, 10, ("silent-exit", [1])),
        (Stage.LEFT_LOOP, 40, 61, ("silent-exit", [1])),  # it may have done its part
        (Stage.AFTER_LOOP, 40, 61, ("hang", [0])),
    ],
)
def test_a_rank_that_quits_its_loop_is_blamed_for_the_save_that_waits(stage, step, seconds, blame):
    scene = stalled(None, None, at=looping(40, phase=events.SAVING, timeout=60))
    scene.exits(1, 0, at=RankStatus(stage, step, uses_api=True, done=True), collectives=6)
    assert scene.killed_after(100) == seconds
    assert scene.blame() == [blame]


GLOO_TIMEOUT = "RuntimeError: [unbound_buffer.cc:78] Timed out waiting 60000ms for recv operation"
WATCHDOG = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"


def raises(scene, rank, summary):
    scene.says(rank, events.ExceptionReport(scene.now, summary, summary))
    assert scene.killed_after(30) is not None


@pytest.mark.parametrize(
    ("error", "blame"), [(GLOO_TIMEOUT, ("hang", [2])), ("ValueError: timed out", ("crash", [0]))]
)
def test_a_timeout_of_the_scripts_own_is_blamed_on_the_rank_that_was_waited_for(error, blame):
    scene = stalled(REDUCE, REDUCE, None, REDUCE)
    assert scene.killed_after(60) is None
    scene.stand(*[RUNNING] * 4, moved=False)  # the collective is over, by failing
    raises(scene, 0, error)
    assert scene.blame() == [blame]
    if error == GLOO_TIMEOUT:
        assert scene.incident.summary == "rank 2 on host1 hung in load_batch (train.py:9) for 1m"
        assert f"rank 0 then timed out: {error}" in scene.incident.details


def test_nccls_watchdog_aborts_long_after_its_timeout_and_the_blame_holds():
    scene, log_matches = (
        stalled(REDUCE, REDUCE, None, REDUCE),
        (LogMatch(0, "nccl", WATCHDOG, 60.0),),
    )
    scene.killed_after(60)
    scene.inspections[0], scene.inspections[2] = found(0), found(2, waits_in=REDUCE)
    scene.stand(*[RUNNING] * 4, log_matches=log_matches, moved=False)
    assert scene.killed_after(240) is None
    scene.exits(0, -6, at=RUNNING, lines=["frame #5: clone"] * 20, log_matches=log_matches)
    scene.clears()
    assert scene.blame() == [("hang", [2])]


def test_a_pause_that_is_over_is_not_blamed_for_a_later_timeout():
    scene = stalled(REDUCE, None)
    scene.killed_after(60)
    for _ in range(5):
        scene.stand(RUNNING, RUNNING)
        scene.wait(1)
    raises(scene, 0, GLOO_TIMEOUT)
    assert scene.blame() == [("crash", [0])]


def test_a_place_is_the_users_line_and_not_elaunchs_own_in_a_checkout():
    ours = Frame("forward", "/src/launcher/elaunch/frameworks/torch/ddp.py", 52, FrameTag.ELAUNCH)
    thread = ThreadStack("MainThread", (ours, Frame("train", "/home/me/train.py", 9)))
    scene = stalled(REDUCE, None, step=20)
    scene.inspections[1] = RankInspection(1, (ProcessStacks(1, "python", "", (thread,)),))
    scene.inspections[0] = found(0, waits_in=REDUCE)
    assert scene.killed_after(60) == 21
    assert "hung in train (train.py:9)" in scene.incident.summary
