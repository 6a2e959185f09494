"""Which devices a launch finds, and how a node's check judges them. The hardware is faked."""

import os
import types

import pynvml
import pytest

import fake_hardware
from elaunch.agent import environment
from elaunch.agent.health_check import NodeDevices
from elaunch.config.compose import compose
from elaunch.launcher.request import request_for
from elaunch.protocol.commands import CheckHealth, Start
from elaunch.protocol.errors import UsageError
from elaunch.protocol.plan import NodeIdentity, RetryPlan
from elaunch.system import accelerators
from elaunch.system.accelerators import nvidia
from elaunch.system.accelerators.interface import Accelerator
from fake_hardware import Gpu

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
ECC = "GPU 2: 3 uncorrected ECC errors"
LOST = "GPU 1: cannot be reached: GPU is lost"


@pytest.fixture(autouse=True)
def bare_node(tmp_path, monkeypatch):
    """With `tmp_path` as its root."""
    monkeypatch.setattr(Accelerator.__init__, "__defaults__", (tmp_path,))
    fake_hardware.break_nvml(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, monkeypatch.setattr)
    for name in (CUDA, HIP, ROCR, "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()


@pytest.fixture
def cards(monkeypatch):
    cards = fake_hardware.gpus(4)
    fake_hardware.install_nvml(lambda: cards, assign=monkeypatch.setattr)
    return cards


def found(**env):
    hardware = accelerators.survey(env)
    return hardware.accelerator, hardware.devices, list(hardware.faults)


def request(*words):
    return request_for(compose(list(words), []), [], ["train.py"], "script")


def recipe_workers(*words):
    config = compose(["+recipe=librispeech", f"recipe.cache={os.getcwd()}", *words], [])
    return request_for(config, [], [], "script").workers.per_node


def node(identity=None, **env):
    return NodeDevices(types.SimpleNamespace(hardware=accelerators.survey(env), identity=identity))


def problems(gpus, **check):
    return list(gpus.faults(CheckHealth((), **check)))


@pytest.mark.parametrize(
    ("visible", "devices", "faults"),
    [
        (None, 4, [ECC]),
        ("0, 3", 2, []),
        ("1,7,2", 1, []),
        ("2,2", 2, [ECC]),
        ("GPU-22aa-bb,GPU-00aa-bb", 2, [ECC]),
        ("GPU-22", 1, [ECC]),
        ("GPU-11aa-bb", 1, []),
        ("GPU-", 0, []),
        ("GPU-99", 0, []),
        ("MIG-part-1,MIG-part-2", 2, [ECC]),
        ("MIG-GPU-22aa-bb/2/0", 1, [ECC]),
        ("", 0, []),
        ("-1", 0, []),
        ("NoDevFiles", 0, []),
    ],
)
def test_nvidias_gpus_by_number_uuid_and_mig_name(cards, visible, devices, faults):
    cards[2].ecc_errors, cards[2].parts = 3, (Gpu("MIG-part-1"), Gpu("MIG-part-2"))
    assert found(**{} if visible is None else {CUDA: visible}) == ("nvidia", devices, faults)


def test_a_lost_gpu_is_found_though_it_no_longer_tells_its_uuid(cards):
    cards[1].error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert found(**{CUDA: "GPU-00,GPU-11"}) == ("nvidia", 2, [LOST])
    assert found(**{CUDA: "GPU-00"}) == ("nvidia", 1, [])


def test_another_jobs_gpu_is_not_numbered(cards):
    cards[0].error, cards[2].ecc_errors = pynvml.NVML_ERROR_NO_PERMISSION, 3
    assert found(**{CUDA: "1"}) == ("nvidia", 1, [ECC])


def test_among_mixed_gpus_a_number_may_mean_any(cards):
    cards[2].model, cards[2].ecc_errors = "B200", 3
    assert found(**{CUDA: "0"})[2] == [ECC]
    assert found(**{CUDA: "0"}, CUDA_DEVICE_ORDER="PCI_BUS_ID")[2] == []


@pytest.mark.parametrize(
    ("env", "devices", "faults"),
    [
        ({}, 3, [ECC]),
        ({HIP: "0,1", CUDA: "2"}, 2, []),
        ({CUDA: "2"}, 1, [ECC]),
        ({ROCR: "2,0", HIP: "0"}, 1, [ECC]),
        ({ROCR: "GPU-0000000000000ab2"}, 1, [ECC]),
        ({HIP: "-1"}, 0, []),
    ],
)
def test_amds_gpus(tmp_path, env, devices, faults):
    fake_hardware.add_amd_gpus(tmp_path, ecc_errors=[0, 0, 3])
    assert found(**env) == ("amd", devices, faults)


def test_a_container_has_only_the_amd_gpus_whose_files_it_was_given(tmp_path):
    fake_hardware.add_amd_gpus(tmp_path, ecc_errors=[0, 0, 3])
    (tmp_path / "dev/dri/renderD130").unlink()
    assert found() == ("amd", 2, [])


@pytest.mark.parametrize(("visible", "workers"), [("0,2,3", 3), ("GPU-11", 1), ("", 2)])
def test_a_recipe_gets_a_worker_for_each_visible_gpu(cards, monkeypatch, visible, workers):
    assert recipe_workers() == 4
    monkeypatch.setenv(CUDA, visible)
    assert recipe_workers() == workers


def test_a_broken_driver_is_named(monkeypatch):
    fake_hardware.break_nvml(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, monkeypatch.setattr)
    with pytest.raises(UsageError, match="version mismatch"):
        request("workers.per_node=gpu")
    assert "version mismatch" in request().notices[-1]
    monkeypatch.setenv(CUDA, "")
    assert request().notices == []


def own_variables(asked, local_rank):
    plan = types.SimpleNamespace(
        workers=asked.workers,
        hardware=asked.hardware,
        nodes=asked.nodes,
        run=types.SimpleNamespace(id="run", signals=asked.run.signals),
    )
    start = Start(0, 0, 1, "127.0.0.1", (1, 2), 0, 0, RetryPlan())
    return environment.variables(plan, start, local_rank, "error.json")


def test_two_ranks_may_share_one_gpu(cards, monkeypatch):
    del cards[1:]
    monkeypatch.setenv(CUDA, "0,0")
    asked = request("workers.per_node=gpu", "workers.virtual_local_rank=true")
    assert (asked.workers.per_node, asked.notices) == (2, [])
    assert own_variables(asked, 1).items() >= {CUDA: "0", "LOCAL_RANK": "0"}.items()
    # The trial must not pass the entry on twice, which CUDA refuses.
    trial = f"import os; print(end=os.environ['{CUDA}'].removeprefix('0'))"
    monkeypatch.setattr(nvidia, "_START_CUDA", trial)
    assert problems(node(NodeIdentity(), **{CUDA: "0,0"}), devices=2, start_runtime=True) == []


def test_a_rank_gets_its_own_amd_gpu(tmp_path, monkeypatch):
    fake_hardware.add_amd_gpus(tmp_path, ecc_errors=[0] * 4)
    monkeypatch.setenv(HIP, "3,1")
    asked = request("workers.per_node=gpu", "workers.virtual_local_rank=true")
    assert own_variables(asked, 1).items() >= {HIP: "1", CUDA: "1"}.items()


def test_evidence_has_memory_faults_and_xid_errors(monkeypatch):
    assert node().states() + node().new_errors() == []
    cards = fake_hardware.gpus(2)
    cards[0].ecc_errors, cards[1].error = 2, pynvml.NVML_ERROR_GPU_IS_LOST
    fake_hardware.install_nvml(lambda: cards, [(cards[1], 79)], monkeypatch.setattr)
    gpus = node()
    assert gpus.states() == ["GPU 0: 1.0 GiB of 80.0 GiB used, 2 uncorrected ECC errors", LOST]
    assert (gpus.new_errors(), gpus.new_errors()) == (["GPU 1 reported Xid 79"], [])


def test_a_check_finds_a_gpu_that_has_gone_since_the_launch(cards):
    gpus = node(NodeIdentity())
    assert problems(gpus, devices=4) == []
    assert problems(gpus, devices=8) == ["it shows 4 NVIDIA GPUs, and the job needs 8"]
    cards.pop()
    assert problems(gpus) == ["it shows 3 NVIDIA GPUs, and had 4 at the launch"]


def test_a_node_without_devices_is_unhealthy_only_for_a_job_that_needs_them():
    assert problems(node(NodeIdentity())) == []
    assert problems(node(NodeIdentity()), devices=1) == [
        "it shows 0 accelerators, and the job needs 1"
    ]


def test_a_lone_node_continues_after_an_ecc_error_but_not_without_a_gpu(cards):
    alone, one_of_many = node(), node(NodeIdentity())
    cards[2].ecc_errors = 3
    assert (problems(alone), problems(one_of_many)) == ([], [ECC])
    cards[1].error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert problems(alone) == [LOST]
    assert problems(node()) == []  # it was launched like that


def test_cuda_may_fail_where_nvml_finds_no_fault(cards, monkeypatch):
    library = (
        "import ctypes, types\n"
        "def name(_, pointer): pointer._obj.value = b'CUDA_ERROR_UNKNOWN'\n"
        "ctypes.CDLL = lambda _: types.SimpleNamespace(cuInit=lambda _: 999, cuGetErrorName=name)"
    )
    monkeypatch.setattr(nvidia, "_START_CUDA", library + nvidia._START_CUDA)
    assert problems(node()) == []
    assert problems(node(), start_runtime=True) == ["CUDA does not start: CUDA_ERROR_UNKNOWN"]


def test_a_tpu_host_serves_one_process(tmp_path, monkeypatch):
    fake_hardware.add_tpus(tmp_path, 4)
    assert found() == ("tpu", 4, [])
    assert (recipe_workers(), recipe_workers("workers.per_node=auto")) == (1, 1)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert recipe_workers() == 2


def nodes_between(least, most):
    words = (f"nodes.min={least}", f"nodes.max={most}", "nodes.endpoint=127.0.0.1:29400")
    return request(*words, "checkpoint.url=store").nodes.allowed


@pytest.mark.parametrize(
    "slice_of_four",
    [
        {"TPU_WORKER_HOSTNAMES": "a,b,c,d"},
        {"TPU_HOST_BOUNDS": "2,2,1"},
        {"TPU_WORKER_HOSTNAMES": "a,b", "MEGASCALE_NUM_SLICES": "2"},
    ],
)
def test_a_slice_needs_all_of_its_hosts(tmp_path, monkeypatch, slice_of_four):
    fake_hardware.add_tpus(tmp_path, 4)
    monkeypatch.setenv("ELAUNCH_TOKEN", "0123456789abcdef" * 2)
    assert nodes_between(2, 2) == (2,)
    with pytest.raises(UsageError, match="cannot vary"):
        nodes_between(2, 4)
    for name, value in slice_of_four.items():
        monkeypatch.setenv(name, value)
    assert nodes_between(2, 6) == (4,)
    with pytest.raises(UsageError, match="--nnodes=4"):
        nodes_between(2, 2)
    assert "has 4 hosts, and needs all" in request().notices[-1]
