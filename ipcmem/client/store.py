"""Named objects that outlive every client."""

import functools
import math
from collections.abc import AsyncIterator, Callable, ItemsView, Iterator, Mapping, MutableMapping, ValuesView
from typing import Any

from ipcmem import protocol
from ipcmem.client.channels import hub
from ipcmem.client.channels.waiting import await_change
from ipcmem.client.channels.watch import Watch
from ipcmem.client.memory.pool import Pool, chosen_pool, memory_limit, message_pool
from ipcmem.client.objects.contents import Access, read_message
from ipcmem.client.objects.parcel import Parcel, fences_in, write_message
from ipcmem.client.references.reference import Reference
from ipcmem.client.session.session import Session
from ipcmem.client.transport.limits import Limit, deadline
from ipcmem.errors import IncompleteBuffer
from ipcmem.settings.checks import check_name

_MISSING: Any = object()


def _load(message: Reference, writable: bool) -> Any:
    contents = read_message(message)
    value = contents.load(Access.COMMON if writable else Access.READ)
    for reference in contents.references:
        reference.wait(math.inf)
    return value


def _too_late(name: str, newer_than: int) -> TimeoutError:
    return TimeoutError(f'nobody stored {"a new " * bool(newer_than)}"{name}" in time')


class Store(MutableMapping[str, Any]):
    """`Client.store`. Values come back read-only: numpy raises on a write, and torch crashes the writer."""

    __module__ = "ipcmem"

    def __init__(self, session: Session) -> None:
        self._session = session

    def put(
        self,
        name: str,
        obj: object,
        *,
        pool: Pool | str | None = None,
        timeout: float | None = 0,
        stream: object = None,
    ) -> int:
        """Replaces the value in one step with a snapshot, and returns its version. Only a Buffer is not copied."""
        return self._put(name, obj, pool, timeout, stream=stream)

    def _put(
        self,
        name: str,
        obj: object,
        pool: Pool | str | None,
        timeout: float | None,
        *,
        stream: object = None,
        replace: bool = True,
    ) -> int:
        session = self._session
        check_name(name, "value")
        with memory_limit(timeout):
            until, parcel = deadline(timeout), Parcel(session, obj, stream, snapshot=True)
            # In few blocks, so that a reader maps them at once and every array can be written to.
            parcel.plan(chosen_pool(session, pool), together=True)
            parcel.place(until)
            message = write_message(message_pool(session), parcel, timeout)
            try:
                fences = fences_in(message)
                if not parcel.copying:  # otherwise the daemon keeps the old value until the fences pass
                    while fences:
                        session.wait_for_fence(fences.pop(), math.inf)
                request = protocol.Bind("store", name, *message.name, fences=fences, replace=replace)
                return session.link.call(request).version
            finally:
                del message  # so that a daemon that we gave up on finds nothing to store

    def _read(self, name: object, writable: bool, newer_than: int = 0) -> tuple[protocol.Named, Any] | None:
        """If the GPU work behind the newest value fails, the daemon goes back to the one before."""
        failed = None
        while (found := self._session.look_up("store", check_name(name, "value"))) and found[1].version > newer_than:
            try:
                return found[1], _load(found[0], writable)
            except IncompleteBuffer:
                if found[0].name == failed:
                    raise
                failed = found[0].name
        return None

    def get(self, name: str, default: Any = None, *, writable: bool = False) -> Any:
        """The value, or `default`. With `writable`, writes go to the shared bytes, where every reader sees them."""
        found = self._read(name, writable)
        return default if found is None else found[1]

    def _next(self, name: str, writable: bool, timeout: float | None, newer_than: int) -> tuple[int, Any]:
        checksum = protocol.checksum(check_name(name, "value"))
        with Limit(until := deadline(timeout), TimeoutError, patient=not timeout):
            while True:
                token = await_change(self._session, checksum, None, until)
                if found := self._read(name, writable, newer_than):
                    return found[0].version, found[1]
                if not await_change(self._session, checksum, token, until):
                    raise _too_late(name, newer_than)

    def wait(self, name: str, timeout: float | None = None, *, writable: bool = False) -> Any:
        """The value, as soon as there is one. Raises TimeoutError."""
        return self._next(name, writable, timeout, 0)[1]

    def watch(self, name: str, *, timeout: float | None = None, writable: bool = False) -> Iterator[tuple[int, Any]]:
        """Yields (version, value) for the present value and for each later one. A slow watcher gets the latest."""
        return self._watch(name, writable, timeout)

    async def _anext(self, name: str, writable: bool, timeout: float | None, newer_than: int) -> tuple[int, Any]:
        session, until, checksum = self._session, deadline(timeout), protocol.checksum(name)
        limit = until, TimeoutError, None, not timeout
        while True:
            token = await_change(session, checksum, None, until)
            async with hub.turn_for_a_thread(session, "store", until):
                found = await hub.in_thread(limit, self._read, name, writable, newer_than)
            if found:
                return found[0].version, found[1]
            if not await hub.hub_of(session).sleep(Watch(session, [], False, checksum, token), until):
                raise _too_late(name, newer_than)

    async def await_value(self, name: str, timeout: float | None = None, *, writable: bool = False) -> Any:
        """As `wait`."""
        return (await self._anext(check_name(name, "value"), writable, timeout, 0))[1]

    def awatch(
        self, name: str, *, timeout: float | None = None, writable: bool = False
    ) -> AsyncIterator[tuple[int, Any]]:
        """As `watch`, for `async for`."""
        return self._watch(name, writable, timeout)

    def _watch(self, name: str, writable: bool, timeout: float | None) -> "_Watch":
        arguments = check_name(name, "value"), writable, timeout
        return _Watch(functools.partial(self._next, *arguments), functools.partial(self._anext, *arguments))

    def __getitem__(self, name: str) -> Any:
        found = self._read(name, False)
        if found is None:
            raise KeyError(name)
        return found[1]

    def __setitem__(self, name: str, obj: object) -> None:
        self.put(name, obj)

    def __delitem__(self, name: str) -> None:
        if not self._session.link.call(protocol.Unbind("store", check_name(name, "value"))):
            raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._session.link.call(protocol.LookUp("store", name[:300])) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._session.link.call(protocol.ListNames("store")))

    def __len__(self) -> int:
        return len(self._session.link.call(protocol.ListNames("store")))

    # The mixins' versions of these take several steps, between which another process could change the store.

    def pop(self, key: str, default: Any = _MISSING) -> Any:
        """Loads the value first, so that one that cannot be loaded stays. A steady writer would win each such race."""
        session = self._session
        if (found := self._read(key, False)) and self._remove(key, found[0]):
            return found[1]
        while found and (newer := session.look_up("store", key)):
            if self._remove(key, newer[1]):
                try:
                    return _load(newer[0], False)
                except IncompleteBuffer:
                    continue
                except BaseException:
                    session.link.call(protocol.Bind("store", key, *newer[0].name, replace=False))
                    raise
        if default is _MISSING:
            raise KeyError(key)
        return default

    def _remove(self, name: str, named: protocol.Named) -> bool:
        return self._session.link.call(protocol.Unbind("store", name, (named.block, named.generation)))

    def popitem(self) -> tuple[str, Any]:
        gone = object()
        while names := list(iter(self)):
            for name in names:
                if (value := self.pop(name, gone)) is not gone:
                    return name, value
        raise KeyError("the store is empty")

    def setdefault(self, key: str, default: Any = None) -> Any:
        while (found := self._read(key, False)) is None:
            self._put(key, default, None, 0, replace=False)
        return found[1]

    def items(self) -> ItemsView[str, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def clear(self) -> None:
        for name in self:  # without loading each value, as the mixin would
            self._session.link.call(protocol.Unbind("store", name))

    def __reduce__(self) -> Any:
        return Store, (self._session,)

    def __repr__(self) -> str:
        return f"<ipcmem.Store of {self._session.link.address}>"


def next_version(store: Store, name: str, newer_than: int, timeout: float | None) -> tuple[int, Any]:
    """As one step of `watch`."""
    return store._next(name, False, timeout, newer_than)


def _present(store: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name in store if (value := store.get(name, _MISSING)) is not _MISSING)


class _Items(ItemsView[str, Any]):
    _mapping: Store

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return _present(self._mapping)


class _Values(ValuesView[Any]):
    _mapping: Store

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in _present(self._mapping))


class _Watch(Iterator[tuple[int, Any]], AsyncIterator[tuple[int, Any]]):
    """Not a generator: that would keep the last value's memory while it waits, and end at its first timeout."""

    def __init__(self, newer: Callable[[int], Any], await_newer: Callable[[int], Any]) -> None:
        self._newer, self._await_newer, self._version = newer, await_newer, 0

    def __next__(self) -> tuple[int, Any]:
        self._version, value = self._newer(self._version)
        return self._version, value

    async def __anext__(self) -> tuple[int, Any]:
        self._version, value = await self._await_newer(self._version)
        return self._version, value
