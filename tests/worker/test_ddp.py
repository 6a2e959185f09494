"""With its buckets pinned, DDP's own errors still point at the right parameters."""

import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from elaunch import frameworks
from elaunch.frameworks import private_apis
from elaunch.frameworks.torch.private_apis import DDP_BUCKETS

pytestmark = pytest.mark.core


@pytest.fixture
def wrap(monkeypatch):
    """Wraps four layers, of which `forward` may use some."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    frameworks.get("torch").make_resumable()
    assert private_apis.problem_of(DDP_BUCKETS) is None

    def wrapped(forward, **options):
        layers = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(4)])
        layers.forward = lambda x: forward(layers, x)
        return torch.nn.parallel.DistributedDataParallel(layers, **options)

    yield wrapped
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("used", "indices"), [([1, 2, 3], "0 1"), ([0, 3], "2 3 4 5"), ([0, 2], "2 3 6 7")]
)
def test_parameters_without_a_gradient(wrap, used, indices):
    model = wrap(lambda layers, x: sum(layers[each](x) for each in used))
    model(torch.ones(8)).sum().backward()
    with pytest.raises(
        RuntimeError, match=rf"did not receive grad for rank 0: {indices}$"
    ) as raised:
        model(torch.ones(8))
    named = re.findall(r"(\d)\.weight", str(raised.value))
    assert {int(layer) for layer in named} == {0, 1, 2, 3} - set(used)


def test_a_parameter_that_is_ready_twice(wrap):
    def twice(layers, x):
        x = layers[0](x)
        for _ in range(2):
            x = checkpoint(layers[1], x, use_reentrant=True)
        return layers[3](layers[2](x))

    model = wrap(twice)
    with pytest.raises(RuntimeError, match="ready twice") as raised:
        model(torch.ones(8)).sum().backward()
    assert re.search(
        r"with name 1.(weight \(the model's parameter 2|bias .* 3)\)", str(raised.value)
    )


def test_the_last_layer_is_in_the_first_bucket_from_the_first_step(wrap):
    model = wrap(lambda layers, x: sum(layer(x) for layer in layers), bucket_cap_mb=1e-4)
    buckets = model.reducer._get_zeros_like_grad_buckets()
    assert len(buckets) > 1
    assert buckets[0].parameters()[0].data_ptr() == model.module[3].bias.data_ptr()
