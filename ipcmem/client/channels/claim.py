"""Items that go to another consumer unless a `with` block ends well."""

import asyncio
import contextlib
import queue
from typing import Any

from ipcmem.client.channels import asynchronous, helpers
from ipcmem.client.channels.inbox import Delivery, Inbox, acknowledge_after, give_all_back, load_batch
from ipcmem.client.transport.limits import Limit
from ipcmem.errors import IpcMemError

_NO_FAULT = KeyboardInterrupt, asyncio.CancelledError  # they say nothing against the item


class _Claim:
    """With `most`, the block gets a list. `attempt` is 1 at the first delivery, and None until there is one."""

    def __init__(self, channel: Inbox, most: int | None, until: float, linger: float, writable: bool | None) -> None:
        self._channel, self._most, self._until, self._linger, self._writable = channel, most, until, linger, writable
        self._batch: list[Delivery] = []
        self.attempt: int | None = None

    def _check_unused(self) -> None:
        if self._batch:
            raise RuntimeError("this claim already has an item: call claim() again for another")

    def _hand_over(self, batch: list[Delivery], items: list[Any]) -> Any:
        self.attempt, self._batch = batch[0].attempt, batch  # only items that have never failed come with others
        return items if self._most else items[0]

    def _settle(self, batch: list[Delivery], error: BaseException | None) -> None:
        session = self._channel.session
        references = [reference for delivery in batch for reference in delivery.open().references]
        if error is not None:
            # Our kernels may still be writing to the items, and the next consumer would not wait for them.
            try:
                for delivery in batch:
                    delivery.open().detach()
                with contextlib.suppress(IpcMemError):  # their failure will do as an end
                    session.fences.wait(session.fences.cover(references, is_sent=False))
            finally:
                for delivery in batch:
                    delivery.give_back() if isinstance(error, _NO_FAULT) else delivery.fail()
            return
        acknowledge_after(batch, session.fences.cover(references, all_work=True) if session.fencers else ())


class Claim(_Claim):
    def __enter__(self) -> Any:
        self._check_unused()
        batch: list[Delivery] = []
        try:
            with Limit(self._until, queue.Empty):
                if not self._channel.gather(batch, self._most or 1, self._until, self._linger):
                    raise queue.Empty
                return self._hand_over(batch, load_batch(batch, True, self._writable))
        except BaseException:
            give_all_back(batch)  # those that are not settled yet, which the traceback would keep taken
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        batch, self._batch = self._batch, []
        self._settle(batch, error)


class AsyncClaim(_Claim):
    async def __aenter__(self) -> Any:
        self._check_unused()
        batch: list[Delivery] = []
        try:
            options = self._most or 1, self._until, self._linger, True, self._writable
            return self._hand_over(batch, await asynchronous.take(self._channel, batch, *options))
        except BaseException:
            give_all_back(batch)
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        batch, self._batch = self._batch, []
        if error is not None and (self._channel.keeps_failures or self._channel.session.fencers):
            # That waits for the daemon or the GPU, and must finish even if we are cancelled.
            await asyncio.shield(asyncio.wrap_future(helpers.submit(self._settle, batch, error)))
        else:
            self._settle(batch, error)
