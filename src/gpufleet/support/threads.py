"""Runs blocking calls beside the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

R = TypeVar("R")


async def detached(call: Callable[[], R]) -> R:
    """Runs a blocking call on a daemon thread, so that a source that hangs cannot keep the process from exiting."""
    answer: Future[R] = Future()
    answer.set_running_or_notify_cancel()

    def work() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(answer)
