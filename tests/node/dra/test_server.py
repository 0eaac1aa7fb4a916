"""What the plugin offers to kubelets of each release."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

from gpufleet.api.health import Health
from gpufleet.node.dra import protocol
from gpufleet.node.dra.proto import dra_pb2, health_pb2, registration_pb2
from gpufleet.node.dra.server import PluginServer


@pytest.mark.parametrize("service", ["v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"])
async def test_each_health_service_is_listed_and_served(short_path, service):
    driver = SimpleNamespace(health=lambda: {"gpu": Health.UNHEALTHY})
    running = asyncio.create_task(PluginServer("d", "node", short_path, driver, lambda: None).run())
    try:
        async with grpc.aio.insecure_channel(f"unix:{short_path}/plugins_registry/d-reg.sock") as channel:
            info = await protocol.GET_INFO.stub(channel)(registration_pb2.Empty(), wait_for_ready=True, timeout=60)
        assert {"v1.DRAPlugin", service} <= set(info.supported_versions)
        async with grpc.aio.insecure_channel(f"unix:{info.endpoint}") as channel:
            watch = channel.unary_stream(f"/{service}/NodeWatchResources", None, health_pb2.HealthResponse.FromString)
            [device] = (await watch(b"", timeout=60).read()).devices
        assert (device.device.pool_name, device.device.device_name, device.health) == ("node", "gpu", 2)
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


async def test_an_error_without_text_still_fails_its_claim(short_path):
    async def prepare(*_):
        raise TimeoutError

    server = PluginServer("d", "node", short_path, SimpleNamespace(prepare=prepare), lambda: None)
    request = dra_pb2.ClaimsRequest(claims=[{"uid": (uid := "00000000-0000-0000-0000-000000000001")}])
    response = await server._prepare(request, SimpleNamespace(add_done_callback=lambda _: None))
    assert response.claims[uid].error == "TimeoutError"
