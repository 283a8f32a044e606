"""Queues in shared memory."""

import logging
import queue
from collections.abc import Callable
from typing import Any, Self, cast

from ipcmem import protocol
from ipcmem.client import asynchronous, names, sharing
from ipcmem.client.buffer import Buffer
from ipcmem.client.pool import Pool, pool_by_id
from ipcmem.client.session import Session
from ipcmem.errors import PoolNotFound, SettingsConflict, ShutDown
from ipcmem.ledger import core
from ipcmem.settings import check_count, check_same

log = logging.getLogger("ipcmem")

MAX_SIZE = 4096  # each operation scans the cells
DEFAULT_SIZE = 8
DEFAULT_DELIVERIES = 3


class Claim:
    """An item that goes to another consumer unless the `with` block ends well."""

    def __init__(self, channel: core.Consumer, until: float) -> None:
        self._channel, self._until = channel, until
        self._delivery: core.Delivery | None = None
        self._holds: list[core.Hold] = []

    def __enter__(self) -> Any:
        if self._delivery is not None:
            raise RuntimeError("this claim already has an item: call claim() again for another")
        delivery = self._channel._take(self._until)
        if delivery is None:
            raise queue.Empty
        try:
            contents = core.Contents(delivery.message)
            obj = contents.load(self._channel._readonly)
        except BaseException as error:
            self._abandon(delivery, error)
            raise
        self._delivery, self._holds = delivery, contents.holds
        return obj

    @staticmethod
    def _abandon(delivery: core.Delivery, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            delivery.give_back()  # it says nothing against the item
        else:
            delivery.fail()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        delivery, holds = self._delivery, self._holds
        self._delivery, self._holds = None, []
        if delivery is None:
            return
        session = self._channel._hold.holder
        if error is not None:
            # Our kernels may still be writing to the item, and the next consumer would not wait for them.
            try:
                for hold in holds:
                    session.fences.finish(hold, quietly=True)
            finally:
                self._abandon(delivery, error)
            return
        narrowed = {hold.narrow for hold in holds if hold.narrow}
        covered = narrowed and all(hold.narrow or not hold.fencer() for hold in holds)
        wide = [] if covered or session.fencer is None else [session.fencer]
        delivery.acknowledge_after([*narrowed, *wide])


class Reader:
    """What a queue and a subscription have in common. `get` is native."""

    _label: Callable[[], str]
    _dropped: int

    @property
    def _native(self) -> core.Consumer:
        return cast(core.Consumer, self)

    def get_nowait(self) -> Any:
        return self._native.get(False)

    async def aget(self, timeout: float | None = None) -> Any:
        """As `get`, and it also waits for the sender's GPU work. If it is cancelled, the item stays."""
        return await asynchronous.get(self._native, timeout)

    def claim(self, timeout: float | None = None) -> Claim:
        """`with q.claim() as obj:` delivers the item again if this process dies or raises inside the block."""
        return Claim(self._native, core.deadline(timeout))

    def qsize(self) -> int:
        """The items that wait. Claimed ones are left out, though they still take up room."""
        return self._native._count()[0]

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return not self._native._count()[1]

    @property
    def dropped(self) -> int:
        """How many items have used up their deliveries, or been pushed out by newer ones."""
        return self._dropped

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self._native.get()
        except ShutDown:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.aget()
        except ShutDown:
            raise StopAsyncIteration from None

    def _note_drop(self) -> None:
        log.warning("%s dropped an item that had used up its deliveries", self._label())


class Writer:
    """What a queue and a topic have in common: a name, a pool for copies, and travelling in a pickle."""

    _hold: core.Hold
    _space: protocol.Space
    _open: Callable[..., None]

    def __init__(self, hold: core.Hold, name: str | None, settings: protocol.ChannelSettings) -> None:
        self._name, self._settings = name, settings
        self._session: Session = hold.holder
        hold.wait(0)
        try:
            inlines = (pool := self._pool()) is None or pool.kind == "host"
        except PoolNotFound:  # it can still be read and deleted, and a put that needs the pool says so
            inlines = False
        self._open(hold, sharing.message_pool(self._session), inlines)

    @classmethod
    def _attach(
        cls,
        session: Session,
        name: str | None,
        asked: protocol.ChannelSettings,
        create: Callable[[], tuple[core.Hold, protocol.ChannelSettings]],
    ) -> Self:
        """Of several processes that make the same name at once, one wins and the others attach."""
        if name is None:
            hold, settings = create()
            return cls(hold, None, settings)
        while (found := names.look_up(session, cls._space, name)) is None:
            hold, settings = create()
            session.link.call(protocol.Bind(cls._space, name, *hold.name, settings))
        hold, named = found
        label = f'{cls._space} "{name}"'
        for setting in ("maxsize", "max_deliveries"):
            check_same(label, setting, getattr(named.settings, setting), getattr(asked, setting))
        if asked.pool not in (None, named.settings.pool):
            raise SettingsConflict(f"{label} exists with another pool: omit pool=, or use another name")
        return cls(hold, name, named.settings)

    @property
    def name(self) -> str | None:
        return self._name

    def _label(self) -> str:
        return f"a nameless {self._space}" if self._name is None else f'{self._space} "{self._name}"'

    def _pool(self) -> Pool | None:
        return None if self._settings.pool is None else pool_by_id(self._session, self._settings.pool)

    def _copy_private(self, parcel: core.Parcel, timeout: float | None) -> None:
        sharing.copy_private(self._session, parcel, self._pool(), timeout)

    def _unbind(self) -> None:
        self._session.link.call(protocol.DeleteChannel(self._space, self._name, *self._hold.name))

    def _description(self) -> tuple[object, ...]:
        return type(self), self._name, self._settings

    def __reduce__(self) -> Any:
        return _load, (core.make_view(self._hold, 0, "uint8"), *self._description())

    def __repr__(self) -> str:
        return f"<ipcmem: {self._label()}>"


def _load(carrier: Buffer, cls: type[Writer], name: str | None, settings: protocol.ChannelSettings) -> Writer:
    return cls(carrier._hold, name, settings)


class Queue(Reader, Writer, core.Producer):
    """A bounded queue for many producers and consumers, any of which may die. Get one from `Client.queue`."""

    __module__ = "ipcmem"
    _space = "queue"

    @property
    def maxsize(self) -> int:
        return self._settings.maxsize or DEFAULT_SIZE

    def put_nowait(self, obj: object) -> None:
        self.put(obj, False)

    async def aput(self, obj: object, timeout: float | None = None) -> None:
        """As `put`. If it is cancelled, nothing has been put."""
        await asynchronous.put(self, obj, timeout)

    def shutdown(self) -> None:
        """From now on `put` raises ShutDown. So does `get`, once every item is taken and every claim has ended."""
        self._shut_down()

    def delete(self) -> None:
        """Shuts the queue down, discards its items and frees its name."""
        self._unbind()


def open_queue(
    session: Session, name: str | None, maxsize: int | None, pool: Pool | None, max_deliveries: int | None
) -> Queue:
    asked = protocol.ChannelSettings(
        None if maxsize is None else check_count(maxsize, "maxsize", MAX_SIZE),
        None if max_deliveries is None else check_count(max_deliveries, "max_deliveries", 10**9),
        None if pool is None else pool._info.id,
    )

    def create() -> tuple[core.Hold, protocol.ChannelSettings]:
        size, deliveries = asked.maxsize or DEFAULT_SIZE, asked.max_deliveries or DEFAULT_DELIVERIES
        hold = core.format_channel(sharing.message_pool(session), size, deliveries, False)
        return hold, protocol.ChannelSettings(size, deliveries, asked.pool)

    return Queue._attach(session, name, asked, create)
