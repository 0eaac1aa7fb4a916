"""Keeps track of the GPUs that the agent can offer to the hub. A change costs only the nodes that it touches."""

from collections import Counter
from collections.abc import Callable

from gpufleet.dispatch.agent import metrics
from gpufleet.dispatch.agent.capacity import gpus_to_register
from gpufleet.dispatch.agent.labels import AGENT, INSTANCE_TYPE
from gpufleet.dispatch.agent.offers import Cards, Offer, Slice, offers_of
from gpufleet.dispatch.agent.settings import Settings
from gpufleet.dispatch.protocol import GPU
from gpufleet.fleet.caches import ChangedNodes
from gpufleet.fleet.model import NodeModel, nodes_of_claim
from gpufleet.kube.controller import Controller
from gpufleet.kube.process import Process
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import ResourceClaim
from gpufleet.kube.types.pod import BOUND_PODS, SlimPod, shrink_pod


class Inventory:
    def __init__(self, process: Process, settings: Settings) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.labeller = Controller("node-labels", self._label, workers=4, clock=process.clock)
        self._client = process.client
        self._settings = settings
        self._changed = changed = ChangedNodes(lambda: self.on_change())
        # By node: each offer, with the number of its healthy GPUs that no other pod has.
        self._offers: dict[str, list[tuple[Offer, int]]] = {}
        self._by_gpu: dict[str, list[tuple[Offer, int]]] = {}
        self._registered: tuple[GPU, ...] | None = None
        # None until the hub has answered. Nodes are not labelled before that, as the names depend on it.
        self._for_icms: bool | None = None
        self._renamed: set[str] = set()

        others = f"{AGENT}!={settings.workload_namespace}"
        selector = ",".join(f"{key}={value}" for key, value in settings.node_selector.items())
        self._nodes = process.watch(Node, labels=selector)
        self._cards = process.watch(Cards)
        slices = process.watch(Slice)
        claims = process.watch(ResourceClaim, labels=others)
        pods = process.watch(SlimPod, labels=others, fields=BOUND_PODS, shrink=shrink_pod)
        changed.follow(self._nodes, lambda node: [node.name])
        changed.follow(self._cards, lambda cards: [cards.name])
        self._slices_on = changed.index(slices, lambda listing: [listing.spec.node_name])
        self._pods_on = changed.index(pods, lambda pod: filter(None, [pod.spec.node_name]))
        # A claim names a pool, and only the pool's slices name its node.
        self._claims_in = claims.index(nodes_of_claim)
        pools = slices.index(lambda listing: [listing.spec.pool.name])
        changed.follow(
            claims, lambda claim: (one.spec.node_name for pool in nodes_of_claim(claim) for one in pools[pool])
        )

    def use_names(self, *, for_icms: bool) -> None:
        if for_icms is not self._for_icms:
            self._for_icms, self._renamed = for_icms, {node.name for node in self._nodes.all()}

    def by_gpu(self) -> dict[str, list[tuple[Offer, int]]]:
        """Returns each GPU name's offers, with the number of healthy GPUs in each that no other pod has."""
        stale, self._renamed = self._changed.take() | self._renamed, set()
        if any([self._refresh(name) for name in stale]):  # noqa: C419
            self._by_gpu = {}
            for _, offers in sorted(self._offers.items()):
                for offer, usable in offers:
                    self._by_gpu.setdefault(offer.gpu, []).append((offer, usable))
            metrics.gpu_nodes.set(len(self._offers))
            metrics.unclassified_nodes.set(len(self._by_gpu.pop("", ())))
        return self._by_gpu

    def gpus(self) -> tuple[GPU, ...]:
        """Returns the GPU types to register with the hub."""
        offers = (offer for group in self.by_gpu().values() for offer, _ in group)
        if self._registered is None:
            self._registered = self._settings.gpus or gpus_to_register(offers, self._settings)
        return self._registered

    def possible_gpus(self) -> tuple[GPU, ...]:
        """Returns the types that there would be if every GPU were healthy and every node open."""
        offers = (offer for group in self.by_gpu().values() for offer, _ in group)
        return gpus_to_register(offers, self._settings, even_if_full=True)

    def usable(self, gpu: str) -> Counter[str]:
        """Returns, by node, how many GPUs of this name the agent's instances can have."""
        found: Counter[str] = Counter()
        for offer, usable in self.by_gpu().get(gpu, ()):
            found[offer.node] += usable
        return found

    def _refresh(self, name: str) -> bool:
        """Works out one node's offers again, and returns whether they have changed."""
        node, cards = self._nodes.get(name), self._cards.get(name)
        offers, listed = [], cards.status.gpus if cards else ()
        if node:
            offers = offers_of(node, self._slices_on[name], listed, self._settings, for_icms=bool(self._for_icms))
        old = self._offers.pop(name, [])
        if offers:
            self._offers[name] = [(offer, max(0, offer.healthy - self._taken(offer))) for offer in offers]
        if offers != [offer for offer, _ in old]:
            self._registered = None
        unlabelled = node and INSTANCE_TYPE not in node.metadata.labels
        if unlabelled and self._for_icms is not None and any(offer.label for offer in offers):
            self.labeller.queue.add(name)
        return self._offers.get(name, []) != old

    def _taken(self, offer: Offer) -> int:
        """Counts the offer's GPUs that others' pods have."""
        if not offer.route.driver:
            return NodeModel(offer.node, pods=self._pods_on[offer.node]).requested(offer.route.resource)
        pools = {listing.spec.pool.name for listing in self._slices_on[offer.node]}
        users = NodeModel(offer.node, claims=[claim for pool in pools for claim in self._claims_in[pool]]).users
        return sum((offer.route.driver, device.rpartition("/")[2]) in users for device in offer.devices)

    async def _label(self, name: str) -> None:
        node = self._nodes.get(name)
        label = next((offer.label for offer, _ in self._offers.get(name, ()) if offer.label), "")
        if node and label and INSTANCE_TYPE not in node.metadata.labels:
            await self._client.patch(node, {"metadata": {"labels": {INSTANCE_TYPE: label}}}, if_unchanged=True)
