"""A map-style dataset whose samples are kept in shared memory, for every worker and job."""

import copy
import logging
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeAlias

from ipcmem import protocol
from ipcmem.client.datasets.base import Dataset
from ipcmem.client.datasets.filling import Filler
from ipcmem.client.datasets.indices import positions
from ipcmem.client.datasets.samples import HEADER_BYTES, Samples, format_samples, private_copy
from ipcmem.client.memory.base_pool import allocate_in, info_of
from ipcmem.client.memory.pool import named_pool
from ipcmem.client.references.reference import Reference
from ipcmem.client.session.session import Session, require_own_daemon
from ipcmem.errors import IpcMemError
from ipcmem.interop.libraries import is_instance
from ipcmem.settings.checks import check_name, check_same
from ipcmem.settings.sizes import format_size, parse_size

log = logging.getLogger("ipcmem")

Transform: TypeAlias = Callable[[Any], Any] | None

_MISSING = object()


class Cache(Dataset):
    """Gives its source's samples, and asks the source only for those that it lacks. Get one from `Client.cache`."""

    __module__ = "ipcmem"
    __slots__ = ("__weakref__", "_has_warned", "_length", "_name", "_reference", "_samples", "_source", "_transform")

    _reference: Reference
    _samples: Samples | Exception  # or why they are out of reach
    _name: str | None
    _length: int
    _source: Any
    _transform: Transform
    _has_warned: bool

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int or not 0 <= index < self._length:
            index = positions(index, self._length)
            if not isinstance(index, int):
                return [self[each] for each in index]
        if not isinstance(samples := self._samples, Samples):
            sample = self._bypass(index, samples)
        elif (sample := samples.find(index, _MISSING)) is _MISSING:
            sample = samples.keep(index, self._source[index])
        return sample if self._transform is None else self._transform(sample)

    def _bypass(self, index: int, why: Exception) -> Any:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s is out of reach, so this process reads its source: %s", _label(self._name), str(why))
        return private_copy(self._reference.session, index, self._source[index])

    def _require_samples(self) -> Samples:
        if not isinstance(self._samples, Samples):
            raise copy.copy(self._samples)
        return self._samples

    def stats(self) -> protocol.CacheStats:
        """Of all the processes that use it."""
        return protocol.CacheStats(*self._require_samples().census())

    def delete(self) -> None:
        """Gives its memory back, and frees its name. Whoever still has it reads the source from now on."""
        if self._reference.error:
            raise copy.copy(self._reference.error)
        self._reference.session.link.call(protocol.DeleteCache(self._name, *self._reference.name))

    def __reduce_in_parcel__(self, is_snapshot: bool = False) -> Any:
        require_own_daemon()
        return _load, (self._reference, self._name, self._length, self._source, self._transform)

    def _over(self, source: Any, transform: Transform) -> "Cache":
        return _load(self._reference, self._name, self._length, source, transform)

    def __copy__(self) -> "Cache":
        return self._over(self._source, self._transform)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self._over(*copy.deepcopy((self._source, self._transform), memo))

    def __repr__(self) -> str:
        return f"<ipcmem: {_label(self._name)} of {self._length:,} samples>"


ForkingPickler.register(Cache, Cache.__reduce_in_parcel__)


def _label(name: str | None) -> str:
    return "a nameless cache" if name is None else f'cache "{name}"'


def _load(reference: Reference, name: str | None, length: int, source: Any, transform: Transform) -> Cache:
    """Maps it now, so that no lookup needs the daemon. An exception here would hang a multiprocessing.Pool."""
    cache = Cache.__new__(Cache)
    cache._reference, cache._name, cache._length = reference, name, length
    cache._source, cache._transform, cache._has_warned = source, transform, False
    try:
        segment = reference.place[1]  # first, since one with an error has no session
        cache._samples = Samples(reference, Filler(reference.session.segments.file_of(segment), _label(name)))
    except (IpcMemError, OSError) as error:
        cache._samples = copy.copy(error)  # without the traceback, whose frames lead back here
    return cache


def _length_of(source: Any) -> int:
    has_both = hasattr(type(source), "__len__") and hasattr(type(source), "__getitem__")
    if not has_both or is_instance(source, "torch.utils.data", "IterableDataset"):
        raise TypeError(
            f"a cache's source must have a length and take an index, and a {type(source).__name__} does not: "
            "to keep all that an iterable gives, use client.pack"
        )
    return len(source)


def _new_block(session: Session, length: int, capacity: int) -> Reference:
    pool = named_pool(session, protocol.CACHE_POOL)
    if capacity > (most := info_of(pool).largest_buffer // 2):
        raise ValueError(f"a cache's capacity can be {format_size(most)} at most, not {format_size(capacity)}")
    format_samples(reference := allocate_in(pool, HEADER_BYTES + capacity, 0), length, capacity)
    return reference


def open_cache(session: Session, source: Any, capacity: object, name: str | None, transform: Transform) -> Cache:
    length, size = _length_of(source), parse_size(capacity, "capacity")
    name = None if name is None else check_name(name, "cache")
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be callable, and a {type(transform).__name__} is not")
    settings = protocol.ChannelSettings()
    reference, _ = session.find_or_make("cache", name, lambda: (_new_block(session, length, size), settings))
    cache = _load(reference, name, length, source, transform)
    samples = cache._require_samples()
    check_same(_label(name), "length", samples.length, length)
    check_same(_label(name), "capacity", samples.capacity, size)
    return cache
