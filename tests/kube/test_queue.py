import asyncio

from gpufleet.api.errors import FleetError
from gpufleet.kube import controller as controller_module
from gpufleet.kube.controller import Controller, WorkQueue
from gpufleet.support.backoff import backoff_seconds
from tests.clock import SkippingClock
from tests.support import eventually


async def test_a_key_waits_once_and_is_in_one_hand_at_a_time():
    queue = WorkQueue()
    for key in "aba":
        queue.add(key)
    assert await queue.take() == "a"
    queue.add("a")
    queue.add("c")
    assert [await queue.take(), await queue.take()] == ["b", "c"]
    queue.done("a")
    assert (await queue.take(), len(queue)) == ("a", 0)


async def test_the_delay_that_ends_first_counts():
    queue = WorkQueue()
    for key, seconds in (("late", 3600), ("soon", 3600), ("soon", 0), ("soon", 3600)):
        queue.add_after(key, seconds)
    async with asyncio.timeout(60):
        assert await queue.take() == "soon"
    assert len(queue) == 0


def test_backoff_doubles_up_to_its_ceiling():
    for failures, most in ((1, 0.05), (2, 0.1), (5, 0.8), (10_000, 60)):
        assert 0.75 * most <= backoff_seconds(failures, ceiling=60) <= most


async def test_each_key_backs_off_alone_and_success_resets_it(monkeypatch, background):
    counted, outcomes = (
        [],
        {"bad": [FleetError("no"), KeyError("bug"), FleetError("no"), 0, FleetError("no"), None], "good": [None]},
    )
    monkeypatch.setattr(controller_module, "backoff_seconds", lambda failures, _: counted.append(failures) or 0)

    async def reconcile(key):
        if isinstance(outcome := outcomes[key].pop(0), Exception):
            raise outcome
        return outcome

    controller = Controller("test", reconcile, workers=2)
    for key in outcomes:
        controller.queue.add(key)
    background(controller.run())
    await eventually(lambda: not any(outcomes.values()))
    assert counted == [1, 2, 3, 1]


async def test_a_controller_stops_although_a_reconciles_clean_up_fails():
    started = asyncio.Event()

    async def reconcile(_):
        if started.is_set():
            return
        try:
            started.set()
            await asyncio.Future()
        finally:
            raise FleetError("the clean-up failed")

    controller = Controller("test", reconcile)
    controller.queue.add("key")
    running = asyncio.create_task(controller.run())
    await started.wait()
    running.cancel()
    await eventually(running.done, timeout=10)
    assert running.cancelled()


async def test_a_delay_follows_the_clock_that_the_queue_was_given():
    clock = SkippingClock()
    queue = WorkQueue(clock=clock)
    queue.add_after("later", 7200)
    queue.add_after("sooner", 3600)
    clock.skip(3600)
    assert await queue.take() == "sooner"
    assert len(queue) == 0
    clock.skip(3600)
    assert await queue.take() == "later"


async def test_bulk_keys_have_their_own_workers_and_delay_no_other(background):
    started, finish = [], asyncio.Event()

    async def reconcile(key):
        started.append(key)
        await finish.wait()

    controller = Controller("test", reconcile, workers=3, bulk_workers=2, is_bulk=lambda key: key.startswith("wave"))
    for key in ("wave-1", "wave-2", "wave-3", "repair"):
        controller.queue.add(key)
    background(controller.run())
    await eventually(lambda: len(started) >= 3)
    assert sorted(started) == ["repair", "wave-1", "wave-2"]
    finish.set()
    await eventually(lambda: "wave-3" in started)
