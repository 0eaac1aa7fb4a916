"""What every process has, shown on the node's."""

import json
import signal
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.node.rig import Rig
from tests.support import eventually


async def test_healthz_fails_while_a_watch_is_dead(client, relay, short_path):
    """Case 24."""
    async with Rig(client, relay.kubeconfig, short_path, ["h100"]) as rig:

        async def answers(code, words):
            status, text = await rig.http("/healthz")
            return status == code and words in text

        await rig.start("--watch-idle-seconds=1.5")
        relay.stall()
        await eventually(lambda: answers(503, "the watch of resourceslices is dead"))
        assert (await rig.http("/readyz"))[0] == 503
        relay.resume()
        await eventually(lambda: answers(200, "ok"))


async def test_sigterm_stops_it_cleanly_with_json_logs_and_flushed_traces(client, control_plane, short_path):
    spans = []

    async def collect(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            spans.extend(span.name for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    collector = web.Application()
    collector.router.add_post("/v1/traces", collect)
    async with TestServer(collector) as server, Rig(client, control_plane.kubeconfig, short_path, ["h100"]) as rig:
        rig.environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": str(server.make_url(""))}
        await rig.start()
        await rig.prepare(await rig.claim(0))
        assert "gpufleet_prepared_claims 1.0" in (await rig.http("/metrics"))[1]
        rig.process.send_signal(signal.SIGTERM)
        assert await rig.exited() == 0
        assert [json.loads(line)["event"] for line in rig.log.splitlines()][-1] == "stopped"
        assert {"prepare", "slices"} <= set(spans)
        assert len(rig.leftovers()) == 2
        await rig.offers(0)


@pytest.mark.parametrize(
    ("flag", "status", "cause"),
    [
        ("--node-name=nobody", 2, "no node named 'nobody'"),
        ("--listen=everywhere", 2, "--listen must be HOST:PORT"),
        ("--host-root=/absent", 1, "/absent/proc/sys/kernel/random/boot_id"),
    ],
)
async def test_a_bad_start_gives_one_message(client, control_plane, short_path, flag, status, cause):
    async with Rig(client, control_plane.kubeconfig, short_path, []) as rig:
        rig.spawn(flag)
        assert await rig.exited() == status
        assert cause in rig.log.splitlines()[-1]
        assert "Traceback" not in rig.log


async def test_a_hung_driver_does_not_delay_the_stop(client, control_plane, short_path):
    async with Rig(client, control_plane.kubeconfig, short_path, ["h100"]) as rig:
        await rig.start("--vendor-timeout-seconds=3600")
        [probe] = rig.children()
        rig.machine.fault(0, "hang")
        await eventually(lambda: "hangs" in rig.log)
        rig.process.send_signal(signal.SIGTERM)
        assert await rig.exited() == 0
        assert not Path(f"/proc/{probe}").exists()
