import sys
import tracemalloc

import msgspec

from gpufleet.explain.dashboard import board as board_module
from gpufleet.explain.dashboard.board import Board
from tests.explain.dashboard.large import LargeFleet, named
from tests.explain.dashboard.scene import spec_of
from tests.support import eventually


async def cost_of_a_change(nodes):
    """Lines of Python run, bytes allocated at the peak and bytes sent, from a watch's event to the frame."""
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    board = Board(cluster := LargeFleet(nodes), None)
    async with board.live.running():
        with board.viewer() as viewer:
            assert len(viewer.next_frame().nodes) == nodes
            tracemalloc.start()
            tracer = sys.gettrace()
            sys.settrace(count)
            try:
                await cluster.break_a_gpu("n7")
                frame = viewer.next_frame()
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                sys.settrace(tracer)
                tracemalloc.stop()
        assert list(frame.nodes) == ["n7"]
        assert frame.capacity.gpus.fenced == 1 + len(range(0, nodes, 500))
        assert not board.live.followers
    return lines, peak, len(msgspec.json.encode(frame))


async def test_a_change_costs_no_more_in_a_large_fleet():
    for small, large in zip(await cost_of_a_change(20), await cost_of_a_change(2000), strict=True):
        assert large < 1.5 * small


async def test_all_pods_are_watched_only_while_a_page_is_open(monkeypatch):
    monkeypatch.setattr(board_module, "FORECAST_SECONDS", 0.01)
    monkeypatch.setattr(board_module, "LINGER_SECONDS", 0.01)
    stack = named("nvidia", {"nodes": 2, "rollout": {"pending": 2}}, spec=spec_of("gpu-stack.yaml"))
    board = Board(cluster := LargeFleet(2, gpustacks=[stack]), None)
    async with board.running():
        for _ in range(2):
            # The two that stay are of gpufleet's own pods and of pending pods.
            await eventually(lambda: cluster.watches["pods"] == 2)
            with board.viewer() as viewer:
                assert "jobs" in viewer.next_frame().overview.unread
                await eventually(lambda: cluster.watches["pods"] == 3)
