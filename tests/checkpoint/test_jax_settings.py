"""No setting that a script gives JAX disturbs a save, a snapshot, a restore or a check."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from test_sharding import set_mesh
from test_snapshot_images import sealed, store

import elaunch
from compare import bits
from elaunch.checkpoint import saving
from elaunch.checkpoint.finite import NonFiniteValue
from elaunch.checkpoint.flatten import flatten_tree
from elaunch.checkpoint.group import Group
from elaunch.frameworks.jax import device_blocks
from elaunch.worker import metrics

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:elaunch.*")
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64

SETTINGS = [
    ("transfer_guard", "disallow"),
    ("transfer_guard", "disallow_explicit"),
    ("default_device", 3),
    ("disable_jit", True),
    ("debug_nans", True),
    ("debug_infs", True),
    ("debug_key_reuse", True),
    ("numpy_rank_promotion", "raise"),
    ("numpy_dtype_promotion", "strict"),
    ("no_tracing", True),
    ("no_execution", True),
    ("default_prng_impl", "rbg"),
    ("enable_x64", True),
    ("array_garbage_collection_guard", "log"),
]


def other_memory():
    """In JAX 0.7 a CPU has only one kind."""
    kinds = {memory.kind for memory in jax.devices()[0].addressable_memories()}
    return "pinned_host" if "pinned_host" in kinds else None


def mesh_of(kind, first=0):
    return Mesh(np.array(jax.devices()[first : first + 4]), ("x",), axis_types=(kind,))


def state_on(mesh):
    def placed(value, *spec, **memory):
        return jax.device_put(value, NamedSharding(mesh, PartitionSpec(*spec), **memory))

    table = np.arange(160, dtype=np.float32).reshape(8, 20)
    with enable_x64(True):
        wide = placed(np.arange(64) + 2**40, "x")
    with jax.default_device(jax.devices()[5]):
        elsewhere = jnp.arange(40)
    return {
        "sharded": placed(table, "x"),
        "replicated": placed(table.astype(jnp.bfloat16)),
        "packed": placed((table % 7).astype(jnp.int4), "x"),
        "offloaded": placed(table, "x", memory_kind=other_memory()),
        "non_finite": placed(
            np.where(table == 3, np.nan, np.where(table == 99, -np.inf, table)), "x"
        ),
        "keys": placed(jax.random.split(jax.random.key(0), 4), "x"),
        "key": jax.random.key(1),
        "weak": placed(jnp.asarray(2.0)),
        "wide": wide,
        "elsewhere": elsewhere,
    }


def placement(array):
    return array.sharding.device_set, array.sharding.memory_kind, array.committed, jax.typeof(array)


def check_under(setting, state, folder):
    loss = state["weak"]
    with setting:
        elaunch.save(state, folder / "saved")
        store(sealed([state, state]), folder / "snapshot")
        restored = [elaunch.load(folder / name, state) for name in ("saved", "snapshot")]
        unplaced = elaunch.load(folder / "saved", subtree="sharded")
        non_finite = saving.scan_non_finite(flatten_tree(state, 0), Group())
        assert metrics.read({"loss": loss}) == {"loss": 2.0}
        assert metrics.value_of(metrics.keep(loss)) == 2.0
    assert non_finite == {"non_finite": NonFiniteValue.NAN | NonFiniteValue.MINUS_INFINITY}
    assert bits(unplaced) == bits(state["sharded"])
    assert not unplaced.committed
    with enable_x64(True):
        for tree in restored:
            assert bits(tree) == bits(state)
            for name, array in state.items():
                assert placement(tree[name]) == placement(array), name


@contextlib.contextmanager
def globally(name, value):
    before = getattr(jax.config, f"jax_{name}")
    jax.config.update(f"jax_{name}", value)
    try:
        yield
        gc.collect(1)
    finally:
        jax.config.update(f"jax_{name}", before)
        # Setting the guard sets one for each direction too, and unsetting it leaves those.
        for way in ("host_to_device", "device_to_device", "device_to_host"):
            jax.config.update(f"jax_transfer_guard_{way}", None)


@pytest.mark.parametrize(
    ("anywhere", "scope"),
    [("device", "thread"), ("device", "global"), ("host", "global")],
    indirect=["anywhere"],
)
@pytest.mark.parametrize(("name", "value"), SETTINGS)
@pytest.mark.slow
def test_under_a_setting(name, value, scope, tmp_path, small_chunks, anywhere, capfd):
    if not hasattr(jax, name):
        pytest.skip("this JAX does not export the setting")
    state = state_on(mesh_of(AxisType.Auto))
    value = jax.devices()[value] if name == "default_device" else value
    if name == "no_tracing":
        for program in (device_blocks._take, device_blocks._put):
            program.clear_cache()
    setting = getattr(jax, name)(value) if scope == "thread" else globally(name, value)
    check_under(setting, state, tmp_path)
    assert "garbage collection" not in capfd.readouterr().err


@pytest.mark.parametrize("first", [0, 2], ids=["its own", "another"])
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_under_a_mesh(kind, first, tmp_path, small_chunks, anywhere):
    @contextlib.contextmanager
    def setting():
        with set_mesh(mesh_of(kind, first)):
            yield
            assert jnp.zeros(4).sharding.mesh == mesh_of(kind, first)

    check_under(setting(), state_on(mesh_of(kind)), tmp_path)


def test_the_scripts_own_check_for_nan_survives_a_snapshot(small_chunks, on_devices):
    divide, state = jax.jit(lambda x: x / x), jnp.ones(64)

    def script():
        divide(jnp.float32(1))
        sealed([state, state])
        with pytest.raises(FloatingPointError):
            divide(jnp.float32(0))

    # Other tests have left a `debug_nans` block on this thread, which ends the check for it.
    with globally("debug_nans", True), ThreadPoolExecutor(1) as thread:
        thread.submit(script).result()


def test_an_offloaded_array_never_passes_through_its_device(tmp_path, monkeypatch, on_devices):
    if not other_memory():
        pytest.skip("this JAX cannot offload on a CPU")
    monkeypatch.delattr(device_blocks.JaxDeviceBlock, "__init__")
    state = state_on(mesh_of(AxisType.Auto))["offloaded"]
    elaunch.save(state, tmp_path)
    assert bits(elaunch.load(tmp_path, state)) == bits(state)


def test_new_arrays_go_to_the_scripts_default_device(tmp_path, anywhere):
    elaunch.save(jnp.ones(3), tmp_path)
    with jax.default_device(jax.devices()[2]):
        assert elaunch.load(tmp_path).devices() == {jax.devices()[2]}
