"""The work that only a long run has: shares, active checks, faulty NICs and power cycles, all on the local node."""

import asyncio
import contextlib

from gpufleet.api.sharing import SHARING_LABEL, Sharing
from gpufleet_lab.hardware import layouts, speed, state
from tests.chaos import pods
from tests.chaos.api import manifest, until
from tests.chaos.cluster import FLAP_SECONDS, PLAN
from tests.chaos.cluster import LOCAL_NODE as NODE
from tests.chaos.evidence import AFTER_REPAIR, Fence, dig, uptime
from tests.chaos.workloads import Work
from tests.support import unique

_BY_HAND = "by-hand"
# The lab's test, with two more figures that say when it had its GPUs.
_TEST = f"""
read began _ </proc/uptime
lines=$({speed.PROGRAM}) || exit
sleep 2
read ended _ </proc/uptime
echo "$lines" | sed 's/"tflops"/"began": '$began', "ended": '$ended', &/'
"""
_CHECKS = {
    AFTER_REPAIR: {"afterRepair": True, "limits": [{"figure": "tflops", "min": 550}]},
    # It competes with pods for its GPU, and the node's other runs wait meanwhile.
    _BY_HAND: {"waitSeconds": 20},
}
_ACTIONS = ("reset", "reboot", "power-cycle")
# The plan has this only for a hang. After the API server's restart, a node that works can be NotReady for a while too.
_POWER_CYCLES = {
    "ladder": [{"action": action, "attempts": 5} for action in _ACTIONS],
    "approvals": [{"id": "all", "standing": True, "actions": _ACTIONS}],
    "timeouts": PLAN["spec"]["timeouts"] | {"notReadySeconds": 30},
}


@contextlib.asynccontextmanager
async def configured(cluster):
    test = {"image": speed.IMAGE, "command": ["sh", "-c", _TEST], "peers": {"enabled": False}}
    for name, spec in _CHECKS.items():
        await cluster.create(manifest("GPUCheck", name, test | spec | {"nodeLabels": {"kubernetes.io/hostname": NODE}}))
    await until("the node to know its check", lambda: dig(cluster.history.get("GPUNode", NODE), "status.checks.seen"))
    cluster.evidence.checked_nodes.add(NODE)
    yield
    for name in _CHECKS:
        await cluster.api.delete("GPUCheck", name)
    await cluster.api.patch("Node", NODE, {"metadata": {"labels": {SHARING_LABEL: None}}})


class LongWork(Work):
    @property
    def _machine(self):
        return self._cluster.machines[NODE]

    @property
    def _sharing(self):
        return self._history.get("Node", NODE)["metadata"]["labels"].get(SHARING_LABEL)

    def _incidents(self, source):
        incidents = dig(self._history.get("GPUNode", NODE), "status.incidents", ())
        return [incident for incident in incidents if incident["source"] == source]

    async def _until_or_stop(self, what, condition):
        await until(what, lambda: condition() or self._stop.is_set())

    def _pick_local_gpu(self):
        return self._chance.choice([*enumerate(card.pci for card in self._machine.cards)])

    def _heal(self, kind):
        with self._machine.editing() as current:
            for card in current.cards:
                card.faults.pop(kind, None)

    async def change_sharing(self):
        """It does not wait for the claims of the other way to end."""
        way = self._chance.choice([way for way in Sharing if way != self._sharing])
        await self._cluster.api.patch("Node", NODE, {"metadata": {"labels": {SHARING_LABEL: way}}})
        await self._rest(50, 100)

    async def share(self):
        way = await until("a way of sharing", lambda: self._sharing)
        pod = pods.on_a_gpu(unique(way), self._chance.choice([*pods.SHARES[way]]))
        seconds, force = self._chance.uniform(8, 25), self._chance.random() < 0.4
        await self._keep(pod, seconds, force=force, may_start=lambda: self._sharing == way)

    async def _run_check(self, check, pci):
        name = unique(check)
        await self._cluster.create(manifest("GPUCheckRun", name, {"check": check, "node": NODE, "devices": [pci]}))
        await self._until_or_stop(
            f"GPUCheckRun {name}", lambda: dig(self._history.get("GPUCheckRun", name), "status.finishedAt")
        )

    async def check_by_hand(self):
        await self._rest(20, 40)
        await self._run_check(_BY_HAND, self._pick_local_gpu()[1])

    async def slow_gpu(self):
        """The check after a repair or an upgrade finds it. It is mended, and tested until it passes."""
        self._machine.fault(self._pick_local_gpu()[0], "slow")
        # How long that takes is up to the other work.
        while not (self._incidents("check") or self._stop.is_set()):
            self._show_speed()
            await self._rest(2, 2)
        await self._rest(5, 15)
        self._heal("slow")
        while (failed := self._incidents("check")) and not self._stop.is_set():
            self._show_speed()
            await self._run_check(AFTER_REPAIR, failed[0]["pci"])
            await self._rest(5, 10)
        await self._rest(30, 90)

    def _show_speed(self):
        """A test reads the copy of the driver that the driver's container has made, and removes when it ends."""
        with contextlib.suppress(FileNotFoundError):
            root = self._cluster.lab.node_path(NODE, "/")
            speed.record(root, state.load(self._machine.root), layouts.DRIVER_CONTAINER)

    async def nic_fault(self):
        await self._rest(15, 45)
        (index, pci), kind = self._pick_local_gpu(), self._chance.choice(("nic-down", "nic-flap", "nic-slow"))
        injected = uptime()

        def is_fenced():
            return any(pci in incident["gpus"] for incident in self._incidents("nic"))

        self._machine.fault(index, kind)
        async with asyncio.TaskGroup() as tasks:
            if kind == "nic-flap":
                tasks.create_task(self._keep_flapping(index, is_fenced))
            await self._until_or_stop(f"{pci} to be fenced for {kind}", is_fenced)
            began = uptime()
        await self._rest(15, 25)
        # A link that has stopped flapping is trusted again by itself.
        ended = min(uptime(), injected + FLAP_SECONDS) if kind == "nic-flap" else uptime()
        if not self._stop.is_set():
            self._cluster.evidence.fences.append(Fence(NODE, pci, began, ended))
        self._heal(kind)
        await until(f"{pci} to return after {kind}", lambda: not self._incidents("nic"))

    async def _keep_flapping(self, index, is_fenced):
        """A process that has just started cannot tell how old the counted drops are, so the link drops again."""
        await self._rest(5, 5)
        while not (is_fenced() or self._stop.is_set()):
            self._heal("nic-flap")
            await self._rest(5, 5)
            self._machine.fault(index, "nic-flap")
            await self._rest(5, 5)

    async def power_cycle(self):
        """The node hangs while the other one has the only place in the budget, so at first its repair has to wait."""

        def status():
            holds = (hold for hold in self._history.all("NodeHold") if dig(hold, "spec.nodeDown"))
            return dig(next(holds, None), "status", {})

        await self._rest(30, 90)
        self._drains.barred_nodes = set(self._cluster.machines)
        await until("the drains to end", lambda: not self._drains.under_way)
        async with self._held(self._cluster.serving_node, scope="Close"):
            repaired = self._watch_repairs(NODE)
            await self._cluster.set_plan(**_POWER_CYCLES, powerCycle=self._cluster.bmc_settings())
            await self._cluster.hang(NODE)
            await until("the dead node's hold", status)
            await asyncio.sleep(5)  # for an order that should not come
            self._cluster.allow_power_cycle(NODE)
        await until("the dead node's hold to be admitted", lambda: status().get("phase") != "Queued")
        self._drains.barred_nodes = {NODE}
        await until("the power cycle", repaired)
        self._cluster.hung.remove(NODE)
        await self._cluster.set_plan()
        self._drains.barred_nodes = set()


# A piece that has been done once is not begun again with less of the run left, so that the run ends on time.
SECONDS_NEEDED = {Work.fault: 45, Work.hold: 30, Work.upgrade: 150, LongWork.power_cycle: 420}


def jobs(cluster):
    """As in `workloads`. The pool has one more GPU than in a short run, and so one more pod."""
    once = (LongWork.change_sharing, LongWork.check_by_hand, LongWork.slow_gpu, LongWork.nic_fault)
    return [
        (Work.lasting_claim, cluster.pooled_pod),
        *[(LongWork.share,)] * 3,
        *((job,) for job in (*once, LongWork.power_cycle)),
    ]
