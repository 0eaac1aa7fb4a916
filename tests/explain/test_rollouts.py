import msgspec
import pytest

from gpufleet.api.stack.resource import GPUStack
from gpufleet.explain.rollouts import stack_rollout


@pytest.mark.parametrize(
    ("canary", "counts", "waves"),
    [
        (1, {"pending": 9, "inProgress": 1}, [(0, 1, 0, 1), (1, 4, 0, 0), (2, 4, 0, 0), (3, 1, 0, 0)]),
        (1, {"pending": 1, "inProgress": 3, "failed": 1}, [(0, 1, 1, 0), (1, 4, 4, 0), (2, 4, 1, 3), (3, 1, 0, 0)]),
        (0, {"pending": 6}, [(1, 4, 4, 0), (2, 4, 0, 0), (3, 2, 0, 0)]),
    ],
)
def test_a_stack_s_counts_fill_its_waves_in_order(canary, counts, waves):
    spec = {"upgrade": {"canary": canary, "maxParallel": "35%"}}
    stack = msgspec.convert({"metadata": {}, "spec": spec, "status": {"nodes": 10, "rollout": counts}}, GPUStack)
    rollout = stack_rollout(stack, {})
    assert list(map(msgspec.structs.astuple, rollout.waves)) == waves
    assert rollout.done == 10 - sum(counts.values())
