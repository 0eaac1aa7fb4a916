"""Applies the FleetPolicy's budgets and windows to the nodes' labels. It does no I/O.

`Limits` says what the policy allows on an otherwise whole fleet. `admission.Budget` counts what is in use.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple, Self

from gpufleet.api.budgets import LABEL_KEY_PATTERN, SHARE_PATTERN, NodeBudget, Priority, Window, nodes_in
from gpufleet.api.errors import InputError
from gpufleet.api.fleetpolicy import POLICY_NAME, FleetPolicySpec
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.nodehold import Blocker, BlockerReason
from gpufleet.fleet.cards import has_device_plugin
from gpufleet.kube.types.core import Node
from gpufleet.operator.disruption.windows import Schedule, Span, common_opening

Labels = Mapping[str, str]


class Domain(NamedTuple):
    """The nodes that share one limit of `spec.budgets`, such as a rack."""

    budget: int
    # The value of the topology label. A node that lacks the label has its own name in `node` instead.
    value: str = ""
    node: str = ""


@lru_cache(1024)
def _shared(domains: tuple[Domain, ...]) -> tuple[Domain, ...]:
    return domains


def has_gpus(node: Node, gpu_node: GPUNode | None, has_slices: bool, gpu_resources: Sequence[str]) -> bool:
    """Whether it is one of the nodes of which a budget is a share."""
    return bool(gpu_node and gpu_node.status.gpus) or has_slices or has_device_plugin(node, gpu_resources)


class Limits:
    """A budget that cannot be read allows nothing, and such a window never opens. `problems` says what is wrong."""

    def __init__(self) -> None:
        # The number of nodes that `spec.maxUnavailable` allows.
        self.overall = 0
        self.gpu_nodes: set[str] = set()
        # By field, such as spec.windows[0].
        self.problems: dict[str, str] = {}
        self._budgets: Sequence[NodeBudget] = ()
        self._windows: Sequence[Window] = ()
        self._schedules: dict[int, Schedule] = {}
        self._labels: dict[str, Labels] = {}
        self._domains: dict[str, tuple[Domain, ...]] = {}
        self._sizes: Counter[Domain] = Counter()
        # The last answer of `common_opening` for each combination of windows, and when it was asked.
        self._openings: dict[frozenset[tuple[int, ...]], tuple[datetime, datetime | None]] = {}

    @classmethod
    def of(cls, spec: FleetPolicySpec, gpu_nodes: Iterable[Node], now: datetime) -> Self:
        limits = cls()
        limits.configure(spec, now)
        for node in gpu_nodes:
            limits.set_node(node.name, node.metadata.labels, True)
        limits.overall = spec.limit(len(limits.gpu_nodes))
        return limits

    def configure(self, spec: FleetPolicySpec, now: datetime) -> bool:
        """Takes the spec's budgets and windows. Returns True if they have changed."""
        if (spec.budgets, spec.windows) == (self._budgets, self._windows):
            return False
        self._budgets, self._windows = spec.budgets, spec.windows
        self.problems, self._schedules, self._openings = {}, {}, {}
        for index, budget in enumerate(spec.budgets):
            if problem := _selector_problem(budget) or _budget_problem(budget):
                self.problems[f"spec.budgets[{index}]"] = problem
        for index, window in enumerate(spec.windows):
            try:
                if problem := _selector_problem(window):
                    raise InputError(problem)
                self._schedules[index] = Schedule(window, now)
            except InputError as error:
                self.problems[f"spec.windows[{index}]"] = str(error)
        for name, labels in list(self._labels.items()):
            self._assign(name, labels, name in self.gpu_nodes)
        return True

    def set_node(self, name: str, labels: Labels | None, has_gpus: bool) -> bool:
        """Takes in a node, or that it is gone. Returns True if that changes a domain, or the number of GPU nodes."""
        known = self._labels.pop(name, None)
        if labels is not None:
            self._labels[name] = labels
        unchanged = has_gpus == (name in self.gpu_nodes) and (not self._budgets or known == labels)
        return not unchanged and self._assign(name, labels, has_gpus)

    def _assign(self, name: str, labels: Labels | None, has_gpus: bool) -> bool:
        before = self._domains.pop(name, ()), name in self.gpu_nodes
        for domain in before[0] if name in self.gpu_nodes else ():
            self._sizes[domain] -= 1
            if not self._sizes[domain]:
                del self._sizes[domain]
        self.gpu_nodes.discard(name)
        if domains := self._domains_for(name, labels) if labels is not None else ():
            self._domains[name] = domains
        if has_gpus:
            self.gpu_nodes.add(name)
            self._sizes.update(domains)
        return before != (domains, has_gpus)

    def _domains_for(self, name: str, labels: Labels) -> tuple[Domain, ...]:
        domains = []
        for index, budget in enumerate(self._budgets):
            if self._selects(budget, f"spec.budgets[{index}]", labels):
                value = labels.get(budget.topology_key) if budget.topology_key else ""
                domains.append(Domain(index, node=name) if value is None else Domain(index, value))
        return _shared(tuple(domains))

    def _selects(self, entry: NodeBudget | Window, field: str, labels: Labels) -> bool:
        # Nobody knows which nodes a bad selector was meant to protect, so it protects all.
        return entry.node_selector.items() <= labels.items() or bool(
            field in self.problems and _selector_problem(entry)
        )

    def domains(self, node: str, priority: Priority | None = None) -> Sequence[Domain]:
        """Returns the domains that the node counts in. With `priority`, only those that limit such holds."""
        domains = self._domains.get(node, ())
        return [each for each in domains if _covers(self._budgets[each.budget], priority)] if priority else domains

    def limit(self, domain: Domain) -> int:
        if f"spec.budgets[{domain.budget}]" in self.problems:
            return 0
        return nodes_in(self._budgets[domain.budget].max_unavailable, self._sizes[domain] or 1)

    def fits(self, nodes: Collection[str], priority: Priority) -> bool:
        """Whether all budgets would allow these nodes at once, if no other node were unavailable."""
        if len(nodes) > self.overall or not self._budgets:
            return len(nodes) <= self.overall
        needed = Counter(domain for node in nodes for domain in self.domains(node, priority))
        return all(count <= self.limit(domain) for domain, count in needed.items())

    def divide(self, nodes: Iterable[str], priority: Priority, largest: int) -> list[list[str]]:
        """Divides the nodes into few parts that each fit the budgets, and whose nodes have the same windows."""
        parts: dict[tuple[tuple[int, ...], int], list[str]] = {}
        used: Counter[tuple[object, ...]] = Counter()
        # For each limit, the number of the first part that has room under it. None stands for a part's own size.
        first_open: Counter[tuple[object, ...]] = Counter()
        for node in nodes:
            windows = self.windows_of(node, priority)
            limits: dict[Domain | None, int] = {each: self.limit(each) or 1 for each in self.domains(node, priority)}
            limits[None] = min(largest, self.overall) or 1
            number = max(first_open[windows, domain] for domain in limits)
            while any(used[windows, domain, number] >= limit for domain, limit in limits.items()):
                number += 1
            parts.setdefault((windows, number), []).append(node)
            for domain, limit in limits.items():
                used[windows, domain, number] += 1
                while used[windows, domain, first_open[windows, domain]] >= limit:
                    first_open[windows, domain] += 1
        return list(parts.values())

    def used_up(self, domain: Domain, group_size: int) -> Blocker:
        """Returns the blocker of a hold that this domain has no place for."""
        field, key = f"spec.budgets[{domain.budget}]", self._budgets[domain.budget].topology_key
        if problem := self.problems.get(field):
            message = f"{field} allows nothing until you correct it: {problem}"
            return Blocker("FleetPolicy", POLICY_NAME, BlockerReason.UNREADABLE, message)
        where = f"with {key}={domain.value}" if key else "that it selects"
        where = f"without the label {key}" if domain.node else where
        message = f"{field} lets {self.limit(domain)} of the nodes {where} be held, cordoned or NotReady"
        if self.limit(domain):
            message += f", so the hold waits for {places(group_size)}"
        return Blocker("FleetPolicy", POLICY_NAME, BlockerReason.BUDGET, message, budget=domain.budget)

    def unlabelled(self) -> dict[int, list[str]]:
        """Returns, by budget, the GPU nodes that lack its topology label."""
        found: dict[int, list[str]] = {}
        for domain in sorted(domain for domain in self._sizes if domain.node):
            found.setdefault(domain.budget, []).append(domain.node)
        return found

    def windows_of(self, node: str, priority: Priority) -> tuple[int, ...]:
        """Returns the indexes of the windows that apply to such a hold."""
        labels = self._labels.get(node, {})
        return tuple(
            index
            for index, window in enumerate(self._windows)
            if _covers(window, priority) and self._selects(window, f"spec.windows[{index}]", labels)
        )

    def opening(self, nodes: Iterable[str], priority: Priority, now: datetime) -> datetime | None:
        """Returns the first time from `now` at which holds may start on all these nodes, or None if they never may."""
        if not self._windows:
            return now
        choices = frozenset(filter(None, (self.windows_of(node, priority) for node in nodes)))
        if (known := self._openings.get(choices)) is None or known[0] != now:
            schedules = [[self._schedules[index] for index in each if index in self._schedules] for each in choices]
            self._openings[choices] = known = now, common_opening(schedules, now)
        return known[1]

    def outside_window(
        self, node: str, priority: Priority, now: datetime, others: Iterable[str] = ()
    ) -> Blocker | None:
        """Returns a blocker if such a hold may not start now. It waits for `others` too, if their windows ever meet."""
        opening = self.opening({node, *others}, priority, now) or self.opening([node], priority, now)
        if opening is None:
            field = f"spec.windows[{self.windows_of(node, priority)[0]}]"
            message = f"{field} never opens until you correct it: {self.problems[field]}"
            return Blocker("FleetPolicy", POLICY_NAME, BlockerReason.UNREADABLE, message)
        if opening == now:
            return None
        message = f"the hold starts only in a maintenance window, and the next opens at {opening:%Y-%m-%dT%H:%M:%SZ}"
        return Blocker("FleetPolicy", POLICY_NAME, BlockerReason.WINDOW, message, until=opening)

    def spans(self, now: datetime) -> dict[int, Span]:
        """Returns each valid window's present or next occurrence, by its index."""
        return {index: schedule.span(now) for index, schedule in self._schedules.items()}

    def open_windows(self, now: datetime) -> set[int]:
        return {index for index, span in self.spans(now).items() if span.start <= now}

    def next_change(self, now: datetime) -> datetime | None:
        """Returns when a window next opens or closes."""
        spans = self.spans(now).values()
        return min((span.end if span.start <= now else span.start for span in spans), default=None)


def places(group_size: int) -> str:
    return "one of them to return" if group_size == 1 else f"places for all {group_size} nodes of its group"


def _covers(entry: NodeBudget | Window, priority: Priority) -> bool:
    return not entry.priorities or priority in entry.priorities


def _selector_problem(entry: NodeBudget | Window) -> str:
    bad = (key for key in entry.node_selector if not re.fullmatch(LABEL_KEY_PATTERN, key))
    return next((f"nodeSelector has the key {key!r}, which is not the name of a label" for key in bad), "")


def _budget_problem(budget: NodeBudget) -> str:
    amount = budget.max_unavailable
    valid = amount >= 0 if isinstance(amount, int) else re.fullmatch(SHARE_PATTERN, amount)
    return "" if valid else f"maxUnavailable {amount!r} is not a count, or a share such as 10%"
