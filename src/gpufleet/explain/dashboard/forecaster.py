"""Gathers what a forecast needs. Like the operator, it watches the fleet's pods only during a rollout."""

import asyncio
from datetime import UTC, datetime

from gpufleet.api.firmware import GPUFirmwareUpdate
from gpufleet.api.fleetpolicy import POLICY_NAME, FleetPolicySpec
from gpufleet.api.stack.resource import GPUStack
from gpufleet.explain.dashboard.forecast import Forecast, Scene, blocking_pods, forecast, is_moving
from gpufleet.explain.live import LiveFleet
from gpufleet.fleet.placement import TenantCache
from gpufleet.kube.client import Client


class Forecaster:
    def __init__(self, client: Client, live: LiveFleet) -> None:
        self.stacks, self.updates = live.watch(GPUStack), live.watch(GPUFirmwareUpdate)
        self._client = client
        self._live = live
        self._pods: TenantCache | None = None
        self._watching: asyncio.Task[None] | None = None

    @property
    def lacks_pods(self) -> bool:
        return self._pods is not None and not self._pods.synced

    async def read(self, tasks: asyncio.TaskGroup) -> Forecast:
        """Returns the present forecast. The watch of pods runs in `tasks`, until `stop`."""
        live, policy = self._live, self._live.policies.get(POLICY_NAME)
        spec, holds = policy.spec if policy else FleetPolicySpec(), live.holds.all()
        stacks, updates = self.stacks.all(), self.updates.all()
        blocking = [blocker.name for _, blocker in blocking_pods(holds)]
        if not (blocking or any(map(is_moving, stacks)) or any(map(is_moving, updates))):
            self.stop()
            return Forecast({}, [])
        if not self._pods or self._pods.gpu_resources != spec.gpu_resources:
            self.stop()
            self._pods = TenantCache(self._client, spec.gpu_resources, lambda: None)
            self._watching = tasks.create_task(self._pods.run())
        scene = Scene(
            datetime.now(UTC),
            spec,
            stacks,
            updates,
            holds,
            {node.name: node for node in live.nodes.all()},
            {node.name: node for node in live.gpu_nodes.all()},
            list(self._pods.tenants()) if self._pods.synced else None,
            {key: tenant.job for key in blocking if (tenant := self._pods.tenant(key)) and tenant.job},
        )
        # In a large fleet this would hold up the frames.
        return await asyncio.to_thread(forecast, scene)

    def stop(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._pods = self._watching = None
