"""What the list of idle GPUs says when Prometheus cannot tell."""

import asyncio

import msgspec
import pytest

from gpufleet.explain.dashboard import idle
from gpufleet.explain.report.hours import FLEET, NODES
from gpufleet.explain.report.prometheus import Prometheus

NOW = 10_000


def recording_since(start):
    async def get(query):
        has_samples = float(query["time"]) >= start and (FLEET in query["query"] or NODES in query["query"])
        result = [{"metric": {"state": state}, "value": [0, "8"]} for state in ("owned", "busy") if has_samples]
        return msgspec.json.encode({"data": {"result": result}})

    return Prometheus("Prometheus at p", get, {})


@pytest.mark.parametrize(
    ("start", "words"), [(NOW + 1, "monitoring.report=true"), (NOW - 599, "less than the last 10 minutes. Wait")]
)
async def test_too_few_samples_are_named_and_are_not_an_empty_list(start, words):
    entries, note = await idle.read_idle(recording_since(start), {}, NOW)
    assert entries is None and note.startswith("Prometheus at p ") and words in note


async def test_a_busy_fleet_is_an_empty_list():
    assert await idle.read_idle(recording_since(NOW - 600), {}, NOW) == ([], "")


async def test_a_silent_prometheus_is_named(monkeypatch):
    monkeypatch.setattr(idle, "ANSWER_SECONDS", 0)
    entries, note = await idle.read_idle(Prometheus("Prometheus at p", lambda _: asyncio.Future(), {}), {}, NOW)
    assert entries is None and note.startswith("Prometheus at p has not answered within 0 s. Check")
