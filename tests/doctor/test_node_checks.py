"""Limits, ptrace, versions and devices, each with a real fault. Only accelerators are faked."""

import subprocess

import pytest
from check_harness import UNPRIVILEGED, by_name, results, search_path, verdicts

import fake_hardware
from elaunch.doctor import frameworks, limits
from elaunch.doctor.results import FoundDevices
from elaunch.frameworks.interface import FrameworkBuild
from harness import ROOT


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("__", ".")).write_text(text)


def test_lowered_limits_are_found_and_the_fix_fits_the_hard_limit(tmp_path):
    code = """
from elaunch.doctor import limits
files, *others = limits.checks(request("workers.per_node=2"))
hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
for pair in [(4096, hard), (1024, hard), (50, 50)]:
    resource.setrlimit(resource.RLIMIT_NOFILE, pair)
    run(files)
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, resource.RLIM_INFINITY))
resource.setrlimit(resource.RLIMIT_AS, (8 << 30, resource.RLIM_INFINITY))
run(*others)
"""
    long = tmp_path / ("long" * 20)
    long.mkdir()
    ample, low, too_low, *rest = results(tmp_path, code, TMPDIR=long)
    assert [each["status"] for each in (ample, low, too_low)] == ["ok", "warning", "failure"]
    assert "ulimit -Sn 4096" in low["fix"]
    assert "limits.conf" in too_low["fix"]
    rest = by_name(rest)
    assert "ulimit -Sf unlimited" in rest["file-size"]["fix"]
    assert rest["memory"]["status"] == "warning"
    assert "TMPDIR is too long" in rest["temp-dir"]["summary"]


def test_a_containers_small_shared_memory_and_a_full_disk(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs mount namespaces")
    (tmp_path / "disk").mkdir()
    mounts = "mount -t tmpfs -o size=64m none /dev/shm && mount -t tmpfs -o size=8m none disk"
    code = """
from elaunch.doctor import limits, storage
wanted = request("run.dir=disk/run")
run(*[each for each in limits.checks(wanted) if "shared" in each.name], *storage.checks(wanted))
assert not os.listdir("disk")
"""
    found = results(tmp_path, code, ["unshare", "-rm", "sh", "-c", f'{mounts} && exec "$@"', "sh"])
    assert verdicts(found) == [
        ("shared-memory", "warning"),
        ("run.dir", "failure"),
        ("checkpoint.url", "failure"),
    ]
    assert "--shm-size" in found[0]["fix"]
    assert "8.0 MiB is free" in found[1]["summary"]


def test_a_cgroups_limits_count(tmp_path):
    group = tmp_path / "groups/job"
    write(tmp_path / "proc", meminfo="MemTotal: 99999999 kB\nMemAvailable: 99999999 kB\n")
    mount = f"1 1 0:1 / {group.parent} rw - cgroup2 cgroup2 rw\n"
    write(tmp_path / "proc/self", cgroup="0::/job\n", mountinfo=mount)
    write(group, pids__max="max", pids__current="5")
    write(group, memory__max=str(1 << 30), memory__current=str(900 << 20))
    write(group.parent, pids__max="100", pids__current="40")
    threads = limits.threads(2, tmp_path / "proc")
    assert (threads.status, "leaves 60 " in threads.summary) == ("failure", True)
    assert "--pids-limit" in threads.fix
    memory = limits.free_memory(2, None, tmp_path / "proc")
    assert (memory.status, "124.0 MiB of the cgroup's" in memory.summary) == ("failure", True)


def test_locked_memory_matters_only_with_infiniband(tmp_path):
    code = """
from elaunch.doctor import limits
from elaunch.doctor.results import Check
resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
check = Check("locked-memory", lambda: [limits.locked_memory(Path("adapters"))], "")
run(check)
os.makedirs("adapters/mlx5_0")
run(check)
"""
    without, with_one = results(tmp_path, code)
    assert (without["status"], with_one["status"]) == ("ok", "warning")
    assert "memlock=-1" in with_one["fix"]


def test_stacks_are_really_read_and_a_denial_is_reported(tmp_path):
    code = """
import ctypes
from elaunch.doctor import ptrace
run(ptrace.check())
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE: the kernel lets no other process look
run(ptrace.check())
"""
    allowed, denied = results(tmp_path, code, UNPRIVILEGED)
    assert (allowed["status"], denied["status"]) == ("ok", "warning")
    assert "faulthandler" in denied["summary"]
    assert "SYS_PTRACE" in denied["fix"]


def test_an_unsupported_version_is_named_with_the_range(tmp_path):
    write(tmp_path / "old/ray-2.9.0.dist-info", METADATA="Name: ray\nVersion: 2.9.0\n")
    code = "from elaunch.doctor import versions; run(versions.check())"
    found = results(tmp_path, code, PYTHONPATH=search_path(tmp_path / "old"))
    assert verdicts(found) == [
        ("elaunch", "ok"),
        ("python", "ok"),
        ("ray", "failure"),
        ("packages", "ok"),
    ]
    assert "ray 2.9.0 is outside" in found[2]["summary"]
    assert found[2]["fix"].startswith("pip install 'ray<")


def test_a_framework_that_crashes_or_hangs_ends_only_its_own_check(tmp_path):
    hang = "import subprocess, time\n"
    hang += "open('child', 'w').write(str(subprocess.Popen(['sleep', '600']).pid))\ntime.sleep(600)"
    write(tmp_path / "broken", torch__py="import ctypes; ctypes.string_at(0)", jax__py=hang)
    code = """
import dataclasses
from elaunch.doctor import frameworks, versions
assert run(frameworks.check("torch", FoundDevices())) is None
assert run(dataclasses.replace(frameworks.check("jax", FoundDevices()), limit=3)) is None
assert not os.path.exists(f"/proc/{Path('child').read_text()}")
run(versions.check())
"""
    torch, jax, after, *_ = results(tmp_path, code, PYTHONPATH=search_path(tmp_path / "broken"))
    assert (torch["status"], jax["status"], after["status"]) == ("failure", "failure", "ok")
    assert "SIGSEGV" in torch["summary"]
    assert "no answer in 3 s" in jax["summary"]


def test_what_the_driver_and_the_bus_say(tmp_path):
    fake_hardware.add_pci(tmp_path / "nvidia", "0000:01:00.0", "0x10de", "0x2330", "0x030200")
    fake_hardware.add_tpus(tmp_path / "tpu", 1)
    fake_hardware.add_amd_gpus(tmp_path / "amd", ecc_errors=[0, 0])
    code = """
import pynvml, fake_hardware
from elaunch.doctor import hardware
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
fake_hardware.break_nvml(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
assert run(hardware.check(Path("tpu"))) == FoundDevices(tpus=1)
assert run(hardware.check(Path("amd"))) == FoundDevices(gpus=2, rocm=True)
check = hardware.check(Path("nvidia"))
run(check)
fake_hardware.break_nvml(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
run(check)
cards = fake_hardware.gpus(2)
cards[1].ecc_errors = 3
fake_hardware.install_nvml(lambda: cards)
assert run(check) == FoundDevices(gpus=2, cuda=12)
os.environ["CUDA_VISIBLE_DEVICES"] = "0,0"
assert run(check).gpus == 1
os.environ["CUDA_VISIBLE_DEVICES"] = ""
assert not run(check).gpus
"""
    found = results(tmp_path, code, PYTHONPATH=search_path(ROOT / "tests"))
    expected = [
        ("ok", "1 TPU chip"),
        ("ok", "no NVIDIA GPU"),
        ("ok", "2 AMD GPUs; GPU 0: 1.0 GiB of 192.0 GiB used"),
        ("warning", "on the PCI bus, but no driver"),
        ("failure", "mismatch"),
        ("failure", "GPU 1: 3 uncorrected ECC errors"),
        ("ok", "2 NVIDIA GPUs, driver 570.86 for CUDA 12.8"),
        ("warning", "hides them"),
    ]
    for result, (status, words) in zip(found, expected, strict=True):
        assert (result["status"], words in result["summary"]) == (status, True), result


@pytest.mark.parametrize(
    ("name", "build", "hardware", "status", "fix"),
    [
        (
            "torch",
            FrameworkBuild("9.0+cpu", (), None),
            FoundDevices(2, 0, 12),
            "warning",
            "for CUDA 12",
        ),
        ("jax", FrameworkBuild("9.0", (), None), FoundDevices(2, 0, 13), "warning", "jax[cuda13]"),
        (
            "torch",
            FrameworkBuild("9.0", (), 13),
            FoundDevices(2, 0, 12),
            "failure",
            "upgrade NVIDIA's driver",
        ),
        (
            "torch",
            FrameworkBuild("9.0", (), 12),
            FoundDevices(2, 0, 12),
            "failure",
            "LD_LIBRARY_PATH",
        ),
        ("torch", FrameworkBuild("9.0", (), 13), FoundDevices(2, rocm=True), "warning", "for ROCm"),
        (
            "jax",
            FrameworkBuild("9.0", (), None, rocm=True),
            FoundDevices(2, rocm=True),
            "failure",
            "rocminfo",
        ),
        ("jax", FrameworkBuild("9.0", (), None), FoundDevices(tpus=4), "warning", "jax[tpu]"),
        (
            "torch",
            FrameworkBuild("1.13.1", (), None),
            FoundDevices(),
            "warning",
            "pip install 'torch>=",
        ),
        ("torch", FrameworkBuild("9.0", (), None), FoundDevices(tpus=4), "ok", ""),
        ("torch", FrameworkBuild("9.0a0+git1", (), 12, gpus=2), FoundDevices(2, 0, 13), "ok", ""),
    ],
)
def test_a_build_is_judged_against_the_hardware(monkeypatch, name, build, hardware, status, fix):
    monkeypatch.delenv("JAX_PLATFORMS")
    result = frameworks.judge(name, build, hardware)
    assert (result.status, fix in (result.fix or "")) == (status, True), result
