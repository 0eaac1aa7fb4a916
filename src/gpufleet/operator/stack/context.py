"""The caches and the state that the stack controllers share. After a restart, all of it is rebuilt from the API."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gpufleet.api.stack.labels import STACK
from gpufleet.api.stack.resource import GPUStack
from gpufleet.fleet.caches import Fleet
from gpufleet.kube.informer import Informer
from gpufleet.kube.process import Process
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.pod import UNFINISHED
from gpufleet.operator.actions.waves import NodeState
from gpufleet.operator.stack.discovery import Cluster
from gpufleet.operator.stack.node_view import NodeView, view_of
from gpufleet.operator.stack.objects import StackObjects
from gpufleet.operator.stack.operand_pod import OperandPod
from gpufleet.operator.stack.rollout import Gate, NodeSummaries
from gpufleet.vendors.common.operands.vendor import Site


@dataclass
class StackState:
    uid: str
    # The last spec that could be applied. Nodes follow it, so an invalid edit leaves what runs alone.
    site: Site | None = None
    summaries: NodeSummaries = field(default_factory=NodeSummaries)
    gate: Gate = Gate.WAIT
    canaries: frozenset[str] | None = None
    # For each target revision, one that works on a node that still waits for that target.
    proven: dict[str, str] = field(default_factory=dict)

    def note_proven(self) -> None:
        waiting = (node for node in self.summaries.counts if node.validated and node.state is NodeState.PENDING)
        self.proven = {node.driver.revision: node.revision for node in waiting if node.driver}


class StackContext:
    """`wake_stack(name)` is called when something about that stack has changed."""

    def __init__(self, process: Process, fleet: Fleet, namespace: str, wake_stack: Callable[[str], None]) -> None:
        self.client = client = process.client
        self.clock = process.clock
        self.fleet = fleet
        self.namespace = namespace
        self.wake_stack = wake_stack
        self.cluster = Cluster()
        self.states: dict[str, StackState] = {}
        self.stacks = Informer(client, GPUStack)
        self.objects = StackObjects(client, namespace, self.stacks, wake_stack)
        self.pods = Informer(client, OperandPod, namespace, labels=STACK, fields=UNFINISHED, shrink=self._share)
        self.pods_by_node = self.pods.index(lambda pod: [pod.spec.node_name])

    def _share(self, pod: OperandPod) -> None:
        pod.share()
        if node := self.fleet.nodes.get(pod.spec.node_name):
            pod.spec.node_name = node.name

    def pods_of(self, stack: str) -> Iterator[OperandPod]:
        """Finds a stack's pods by searching all operands. Only removals ask, so an index is not worth its memory."""
        return (pod for pod in self.pods.all() if pod.metadata.labels.stack == stack)

    def view(self, site: Site, node: Node) -> NodeView | None:
        fleet, name = self.fleet, node.name
        slices, holds, pods = fleet.slices_by_node[name], fleet.holds_by_node[name], self.pods_by_node[name]
        return view_of(
            site, self.stacks.all(), self.cluster.rivals, node, fleet.gpu_nodes.get(name), slices, holds, pods
        )
