"""Services: functions that other processes call."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ipcmem import protocol
from ipcmem.client.calls import asynchronous
from ipcmem.client.calls.caller import new_service
from ipcmem.client.calls.futures import Dispatcher
from ipcmem.client.calls.serving import Server
from ipcmem.client.channels.channel import DEFAULT_DELIVERIES, MAX_SIZE
from ipcmem.client.channels.inbox import Inbox
from ipcmem.client.channels.named import Named, find_or_make, settings_of
from ipcmem.client.channels.reader import stats_of
from ipcmem.client.memory.pool import Pool
from ipcmem.client.objects.contents import Access
from ipcmem.client.session.session import Made, Session
from ipcmem.errors import WorkerDied
from ipcmem.settings.checks import check_count, check_linger
from ipcmem.settings.sizes import GiB

DEFAULT_SIZE = 256
_BYTES_IN_FLIGHT = GiB  # of one caller


class Service(Named[Inbox]):
    """Requests from any processes, answered by any that serve it. Get one from `Client.service`."""

    __module__ = "ipcmem"
    _space, _native = "service", Inbox
    _last_dispatcher: Dispatcher | None = None

    def _dispatcher(self) -> Dispatcher:
        dispatcher = self._last_dispatcher
        if dispatcher is None or not dispatcher.is_ours:
            size, deliveries = self._channel.limits
            text = f"{self._channel.label} gave up on this request: its server died in each of {deliveries} deliveries"
            death = functools.partial(WorkerDied, text)
            dispatcher = Dispatcher(self._channel, size, 1, _BYTES_IN_FLIGHT, Access.LAST, death)
            self._last_dispatcher = dispatcher
        return dispatcher

    def serve(self, function: Callable[[Any], Any], *, batch: int | None = None, linger: float = 0) -> None:
        """Answers requests with the function's results, until the service is shut down and drained, or deleted.

        With `batch`, the function takes a list of up to so many, gathered for up to `linger` seconds after the first,
        and returns a list as long. If it raises, they run again one at a time.
        """
        if not callable(function):
            raise TypeError(f"function must be callable, not {function!r}")
        most = 0 if batch is None else check_count(batch, "batch", MAX_SIZE)
        if check_linger(linger) and batch is None:
            raise ValueError("linger is the wait for the rest of a batch: pass batch= too")
        Server(self._channel, function, most, linger).run()

    def submit(self, request: object) -> "concurrent.futures.Future[Any]":
        """Sends the request, once there is room. Its future can be cancelled until a server begins it."""
        return self._dispatcher().submit(request)

    def call(self, request: object, timeout: float | None = None) -> Any:
        """Returns the reply, or raises what the function raised. After TimeoutError, the request will not begin."""
        return self._dispatcher().call(request, timeout)

    async def acall(self, request: object, timeout: float | None = None) -> Any:
        """As `call`. Once it is cancelled, the request will not begin."""
        return await asynchronous.call(self._dispatcher(), request, timeout)

    def stats(self) -> protocol.QueueStats:
        """Those of its queue of requests. `dropped` includes the ones that their callers gave up."""
        return stats_of(self._channel)

    def shutdown(self) -> None:
        """From now on a new call raises ShutDown. `serve` returns once the others are answered."""
        self._channel.shut_down()

    def delete(self) -> None:
        """Shuts the service down, fails its unanswered calls with ShutDown, and frees its name."""
        self._unbind()


def open_service(
    session: Session, name: str | None, maxsize: int | None, max_deliveries: int | None, pool: Pool | None
) -> Service:
    asked = settings_of(maxsize, max_deliveries, pool)

    def make() -> Made:
        size, deliveries = asked.maxsize or DEFAULT_SIZE, asked.max_deliveries or DEFAULT_DELIVERIES
        return new_service(session, size, deliveries), replace(asked, maxsize=size, max_deliveries=deliveries)

    reference, settings = find_or_make(session, "service", name, asked, make)
    return Service(reference, name, settings)
