"""Where agents come from: this machine, nodes that apply to join, or somebody else's cluster."""

import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from elaunch.cluster.agent_pool import AgentPool
from elaunch.cluster.join_store import JoinStore, draining_nodes
from elaunch.protocol.events import NodeDraining
from elaunch.protocol.joining import SupervisorConfig
from elaunch.protocol.plan import LaunchPlan

# Ray tells of neither applicants nor drains, so it is asked: often while nodes come and go.
_LOOK_INTERVAL, _SETTLED_LOOK_INTERVAL = 0.25, 1.0
_SETTLED_AFTER = 60.0
_ASK_AGAIN = 2.0  # so that agents that cannot start do not come round in a tight loop


class AgentPlacer:
    def __init__(
        self,
        brief: SupervisorConfig,
        cluster: AgentPool,
        reserve: dict[str, Any],
        tell: Callable[[NodeDraining], None],
    ) -> None:
        self.own: int | None = None  # the node on this machine
        self._brief, self._cluster, self._reserve, self._tell = brief, cluster, reserve, tell
        self._ray_nodes: dict[int, str] = {}
        self._drained: set[int] = set()
        self._owed: list[float] = []  # when to ask the cluster for another node
        self._changed = time.monotonic()  # when a node last came or went
        context, kv_store = ray.get_runtime_context(), None
        if brief.external_cluster:
            self._owed = [0.0] * brief.plan.nodes.allowed[-1]
        else:
            self.own = self._place(brief.plan, context.get_node_id())
        if brief.hosting:
            kv_store = JoinStore(context.gcs_address)
            kv_store.post(brief.hosting[1])
        if brief.plan.member:
            threading.Thread(target=self._watch, args=(kv_store,), daemon=True).start()

    def note_place(self, node: int, ray_node: str) -> None:
        self._ray_nodes[node], self._changed = ray_node, time.monotonic()

    def replace(self, node: int) -> None:
        """A node with a launcher of its own applies again by itself."""
        ray_node, self._changed = self._ray_nodes.pop(node, ""), time.monotonic()
        if node == self.own:
            self.own = self._place(self._brief.plan, ray_node)
        elif self._brief.external_cluster:
            self._owed.append(time.monotonic() + _ASK_AGAIN)

    def _place(self, plan: LaunchPlan, ray_node: str) -> int:
        there = NodeAffinitySchedulingStrategy(ray_node, soft=False)
        node = self._cluster.add_agent(plan, None, num_cpus=0, scheduling_strategy=there)
        self.note_place(node, ray_node)
        return node

    def _watch(self, kv_store: JoinStore | None) -> None:
        while True:
            try:
                if kv_store:
                    for ray_node, plan in kv_store.take_applicants().items():
                        self._place(plan, ray_node)
                self._ask_for_owed_nodes()
                self._tell_of_drains()
            except (ray.exceptions.RayError, OSError):  # Ray's head is slow; the job need not be
                traceback.print_exc()
            settled = time.monotonic() - self._changed > _SETTLED_AFTER
            time.sleep(_SETTLED_LOOK_INTERVAL if settled else _LOOK_INTERVAL)

    def _ask_for_owed_nodes(self) -> None:
        brief = self._brief
        while brief.external_cluster and self._owed and self._owed[0] <= time.monotonic():
            self._cluster.add_agent(brief.plan, brief.external_cluster[1], **self._reserve)
            del self._owed[0]

    def _tell_of_drains(self) -> None:
        draining = draining_nodes()
        for node, ray_node in self._ray_nodes.copy().items():
            if ray_node in draining and node not in self._drained:
                self._drained.add(node)
                self._tell(NodeDraining(node, drained=True))
