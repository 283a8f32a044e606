"""A call from an event loop. Helper threads do what would block, and the receiver loads the reply."""

import asyncio
import contextlib
import math
import queue
import time
from typing import Any

from ipcmem.client.calls import failures
from ipcmem.client.calls.caller import Call
from ipcmem.client.calls.futures import Dispatcher
from ipcmem.client.channels.hub import has_line, in_thread, limited, turn_for_a_thread
from ipcmem.client.transport.limits import deadline

_SLICE_SECONDS = 0.1  # of a wait for room, so that a cancellation frees the thread
_PAUSE_SECONDS = 0.002


async def _send(dispatcher: Dispatcher, call: Call, until: float) -> None:
    """Raises queue.Full if the daemon is silent for too long."""
    session, line, limit = dispatcher.session, (dispatcher.service.reference.name, "call"), (until, queue.Full)
    order = getattr(limited(limit, call.prepare), "order", None)
    if not has_line(session, line) and limited(limit, call.try_send, 0, False):
        return
    async with turn_for_a_thread(session, line, math.inf):
        if order is not None and order.is_this_threads:
            while not limited(limit, call.send, 0):
                await asyncio.sleep(_PAUSE_SECONDS)
        else:
            while not await in_thread(limit, call.send, time.monotonic() + _SLICE_SECONDS):
                pass


async def call(dispatcher: Dispatcher, request: object, timeout: float | None) -> Any:
    until, loop, is_done = deadline(timeout), asyncio.get_running_loop(), asyncio.Event()

    def tell(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(is_done.set)

    begun = dispatcher.new_call(request)
    try:
        future = dispatcher.future_for(begun)
        future.add_done_callback(tell)
        async with asyncio.timeout(None if timeout is None else until - time.monotonic()) as clock:
            await _send(dispatcher, begun, until)
            await is_done.wait()
    except (TimeoutError, queue.Full):
        if time.monotonic() < until and not clock.expired():  # the request's own pickling has raised it
            raise
        raise failures.too_late(dispatcher.service.label, timeout) from None
    finally:
        begun.end()
    try:
        return future.result()
    finally:
        del future  # an error's traceback has this frame
