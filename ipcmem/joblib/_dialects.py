"""How tasks and results are pickled, so that they mean what they do with loky."""

import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
from joblib._memmapping_reducer import _get_backing_memmap, _reduce_memmap_backed

from ipcmem.client.calls import room
from ipcmem.client.memory.pool import built_in_pool
from ipcmem.client.objects.parcel import MultiprocessingPickler, Parcel
from ipcmem.client.objects.shared import unpack
from ipcmem.client.references.reference import Reference, reference_to
from ipcmem.client.session.session import Session
from ipcmem.executors.dialect import Dialect

# By `mmap_mode`, as `Client.share` has it.
WRITABLE = {"r": False, "readonly": False, "c": None, "copyonwrite": None}
WRITABLE |= dict.fromkeys(["r+", "readwrite", "w+", "write"], True)


class _Pickler(MultiprocessingPickler, cloudpickle.Pickler):  # type: ignore[misc]
    @property
    def dispatch_table(self) -> dict[type, Any]:  # type: ignore[override]
        return {**super().dispatch_table, **cloudpickle.Pickler.dispatch_table}

    def reducer_override(self, obj: Any) -> Any:
        reduced = MultiprocessingPickler.reducer_override(self, obj)
        return cloudpickle.Pickler.reducer_override(self, obj) if reduced is NotImplemented else reduced


def _file_under(array: Any) -> Any:
    found = _get_backing_memmap(array) if type(array) in (np.ndarray, np.memmap) else None
    return found if isinstance(found, np.memmap) else None


class Results(Dialect):
    """An array in a mapped file stays there, so that tasks can write their output into it."""

    pickler = _Pickler

    def diverts(self, array: Any) -> bool:
        return _file_under(array) is not None or super().diverts(array)

    def reduce(self, array: Any) -> Any:
        file = _file_under(array)
        return NotImplemented if file is None else _reduce_memmap_backed(array, file)


class _Copy:
    """Of a large array. Unless it is kept, it lasts only while some task has it."""

    def __init__(self, session: Session, array: Any, writable: bool | None, forget: Callable[[Any], object]) -> None:
        room.place_now(parcel := Parcel(session, np.asarray(array), writable=writable, dialect=Dialect()))
        self._session, self._alive, self.payload = session, weakref.ref(array, forget), parcel.payload()
        self.kept: list[Reference] | None = parcel.references
        self._names, self.nbytes = [reference.name for reference in parcel.references], array.nbytes

    def keep(self) -> bool:
        """Returns False if it is gone."""
        if self.kept is None or len(self.kept) < len(self._names):
            self.kept = [reference for name in self._names if (reference := reference_to(self._session, *name))]
        return len(self.kept) == len(self._names)


class Tasks(Results):
    """For one call of a `Parallel`. An array of more than `most_bytes` is copied once for all of its tasks.

    Once such copies fill their share of the pool, a further one is kept only if a second task needs it.
    """

    def __init__(self, session: Session, most_bytes: int | None, writable: bool | None) -> None:
        self._session, self._writable = session, writable
        self._most_bytes = math.inf if most_bytes is None else most_bytes
        self._copies: dict[int, _Copy] = {}  # by the array's id

    def _is_large(self, array: Any) -> bool:
        return type(array) in (np.ndarray, np.memmap) and array.nbytes > self._most_bytes and not array.dtype.hasobject

    def diverts(self, array: Any) -> bool:
        return self._is_large(array) or super().diverts(array)

    def reduce(self, array: Any) -> Any:
        """Only the team's receiver calls it."""
        if not self._is_large(array) or _file_under(array) is not None:
            return super().reduce(array)
        copies = self._copies
        copy = known = copies.get(id(array))
        if copy is None or not copy.keep():
            forget = functools.partial(copies.pop, id(array))
            copy = copies[id(array)] = _Copy(self._session, array, self._writable, forget)
        reduced = unpack, (copy.payload, copy.kept)
        if known is None and not self._writable and self._is_full():
            copy.kept = None
        return reduced

    def _is_full(self) -> bool:
        kept = sum(copy.nbytes for copy in list(self._copies.values()) if copy.kept)
        return kept > room.allowance(built_in_pool(self._session, -1), sys.maxsize)

    def forget(self) -> None:
        self._copies.clear()
