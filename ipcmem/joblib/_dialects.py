"""How tasks and results are pickled, so that they mean what they do with loky."""

import functools
import math
import threading
import weakref
from collections import OrderedDict
from typing import Any

import cloudpickle
import numpy as np
from joblib._memmapping_reducer import _get_backing_memmap, _reduce_memmap_backed

from ipcmem.client.calls import room
from ipcmem.client.memory.pool import built_in_pool
from ipcmem.client.objects.parcel import MultiprocessingPickler, Parcel
from ipcmem.client.objects.shared import unpack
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


class Tasks(Results):
    """For one call of a `Parallel`. An array of more than `most_bytes` is copied once for all of its tasks.

    If such copies come to fill their share of the pool, the one that was used longest ago is forgotten.
    """

    def __init__(self, session: Session, most_bytes: int | None, writable: bool | None) -> None:
        self._session, self._writable = session, writable
        self._most_bytes = math.inf if most_bytes is None else most_bytes
        self._copies: OrderedDict[int, tuple[weakref.ref[Any], int, tuple[Any, ...]]] = OrderedDict()  # by id
        self._lock = threading.RLock()

    def _is_large(self, array: Any) -> bool:
        return type(array) in (np.ndarray, np.memmap) and array.nbytes > self._most_bytes and not array.dtype.hasobject

    def diverts(self, array: Any) -> bool:
        return self._is_large(array) or super().diverts(array)

    def reduce(self, array: Any) -> Any:
        if not self._is_large(array) or _file_under(array) is not None:
            return super().reduce(array)
        with self._lock:
            known = self._copies.pop(id(array), None) or self._copy(array)
            self._copies[id(array)] = known
        return unpack, known[2]

    def _copy(self, array: Any) -> tuple["weakref.ref[Any]", int, tuple[Any, ...]]:
        allowance = room.allowance(built_in_pool(self._session, -1), 1 << 62)
        kept = sum(size for _, size, _ in list(self._copies.values()))
        while not self._writable and self._copies and kept + array.nbytes > allowance:  # those would part ways
            kept -= self._copies.popitem(last=False)[1][1]
        parcel = Parcel(self._session, np.asarray(array), writable=self._writable, dialect=Dialect())
        room.place_now(parcel)
        alive = weakref.ref(array, functools.partial(self._copies.pop, id(array)))
        return alive, array.nbytes, (parcel.payload(), parcel.references)

    def forget(self) -> None:
        self._copies.clear()
