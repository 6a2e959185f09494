"""The probe: what a rank does, unasked, so that an unchanged script can be watched.

It uses private APIs of torch and JAX. Where one is missing there is less evidence, never a failure.
"""

import faulthandler
from types import ModuleType

from elaunch import processes
from elaunch.worker import compile_caches, jax_group, torch_group
from elaunch.worker.imports import after_imports
from elaunch.worker.link import Link
from elaunch.worker.page import STACKS_SIGNAL
from elaunch.worker.probe.jax_sensor import JaxSensor
from elaunch.worker.probe.lookout import Lookout
from elaunch.worker.probe.torch_sensor import TorchSensor


def install(link: Link) -> Lookout:
    """The lookout starts with the first framework that the script imports."""
    lookout, seat = Lookout(link), link.seat
    if seat is None:
        return lookout
    faulthandler.register(STACKS_SIGNAL, seat.page, all_threads=True)
    processes.allow_tracing_from(seat.run.launcher_pid)
    timeouts, torch_sensor = seat.run.timeouts, TorchSensor(link.page)

    def on_torch(torch: ModuleType) -> None:
        torch_sensor.attach(torch)
        lookout.add(torch_sensor)

    def on_jax(jax: ModuleType) -> None:
        jax_group.adapt(jax, link, timeouts)
        compile_caches.mend_jax(jax)
        lookout.add(JaxSensor(jax, link))

    after_imports(
        {
            "torch": on_torch,
            "torch.distributed": lambda dist: torch_group.adapt(dist, link, timeouts),
            "torch._dynamo.eval_frame": torch_sensor.forwards.attach_compiler,
            "torch._inductor.cpp_builder": compile_caches.mend_inductor,
            "jax": on_jax,
        }
    )
    return lookout
