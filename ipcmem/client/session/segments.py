"""Maps each segment once, at the first use of its bytes, and unmaps it when the daemon retires it."""

import atexit
import contextlib
import contextvars
import logging
import os
import threading
import time
from collections.abc import Iterator

from ipcmem import protocol
from ipcmem.backing import BACKINGS, memfd, pages
from ipcmem.backing.base import Region
from ipcmem.client.fences.fences import Fences
from ipcmem.client.gpu.contexts import capture_in_progress
from ipcmem.client.gpu.streams import is_idle, unregister_if_idle
from ipcmem.client.references.base_session import BaseSession
from ipcmem.client.references.mapping import Mapping
from ipcmem.client.transport.limits import Turn
from ipcmem.client.transport.link import Link
from ipcmem.errors import BufferLost, DaemonUnavailable, IpcMemError, Unreachable
from ipcmem.system import driver

log = logging.getLogger("ipcmem")

_BUSY_SECONDS = 0.05  # between looks at whether the GPU is idle
_PATIENT_TRIES = 10

# Python ends a background thread that asks for the GIL during the exit, and inside cuda.core's C++ that aborts the
# process. So the exit waits for an unmapping in progress, and lets no other begin.
_unmapping = threading.RLock()
atexit.register(_unmapping.acquire, timeout=5)
os.register_at_fork(after_in_child=_unmapping._at_fork_reinit)  # type: ignore[attr-defined]

_is_lazy = contextvars.ContextVar("is_lazy", default=False)


@contextlib.contextmanager
def mapping_lazily() -> Iterator[None]:
    """Meanwhile a segment is neither populated nor pinned. A pinned one is at its next `expose`.

    So a reader can copy from one segment while it prepares the next.
    """
    token = _is_lazy.set(True)
    try:
        yield
    finally:
        _is_lazy.reset(token)


class SegmentMapping(Mapping):
    def __init__(self, segment: int, region: Region, grant: protocol.SegmentGrant, readonly: bool) -> None:
        on_gpu = region.gpu if grant.pool.kind == "device" else None
        device, protected = -1 if on_gpu is None else on_gpu, readonly and BACKINGS[grant.pool.backing].maps_readonly
        super().__init__(region.address, grant.size, device, region.gpu is not None, protected)
        self.segment, self.region, self.kind, self.has_holes = segment, region, grant.pool.kind, grant.has_holes
        self.pinned_on, self.is_mempool = 0, grant.pool.backing == "mempool"
        self.second: Region | None = None  # see `Segments.land`
        self.pinnable = self.kind == "pinned" and region.gpu is None
        self._is_populated = region.gpu is not None or grant.has_holes

    def populate(self) -> None:
        if not self._is_populated:
            pages.populate(self.address, self.size)
            self._is_populated = True

    def register(self, address: int, gpu: int) -> int:
        """Returns where kernels find it. The address is noted first, since Ctrl-C can hide that the driver took it.

        If a registration outlived its mapping, a GPU would take the old pages for whatever is mapped there next.
        """
        self._unregister()
        self.pinned_on, self.registered = gpu, address
        return memfd.pin(address, self.size, gpu, self.readonly)

    def _unregister(self) -> None:
        if self.registered:
            memfd.unpin(self.registered, self.pinned_on)
            self.registered = 0

    def leave_gpu(self) -> bool:
        """Returns False, with nothing done, while closing it would hold up the program's kernels or ruin a capture."""
        if self.registered and not self._try_unregistering():
            return False
        if self.is_mempool:
            return is_idle()
        return not self.needs_cuda or not capture_in_progress()

    def _try_unregistering(self) -> bool:
        with contextlib.suppress(IpcMemError):  # `close` meets it again
            result = unregister_if_idle(self.pinned_on, self.registered)
            self.registered *= result != 0
            return result != driver.NOT_READY
        return True

    def close(self) -> None:
        super().close()
        try:
            self._unregister()
            if self.second is not None:
                self.second.unmap()
            with _unmapping if self.needs_cuda else contextlib.nullcontext():
                self.region.unmap()
        except IpcMemError as error:  # after a kernel's fault, every driver call fails
            log.warning("a segment stays mapped until this process ends: %s", error)


class File:
    """A segment's descriptor, unless the program has closed it, and its number is another file's by now."""

    def __init__(self, fd: int) -> None:
        self.fd, self._status = fd, os.fstat(fd)

    def is_open(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.fd), self._status)
        except OSError:
            return False

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # Python may be shutting down
            if self.is_open():
                os.close(self.fd)


class Segments:
    def __init__(self, session: BaseSession, link: Link, fences: Fences) -> None:
        self._mappings: dict[int, SegmentMapping] = session.mappings
        self._session, self._link, self._fences = session, link, fences
        self._turns: dict[int, Turn] = {}  # by segment, so that mapping a large one delays no other
        self._retired: dict[int, tuple[int, float]] = {}  # by segment: the tries so far, and when the next is due
        self._files: dict[int, File] = {}  # by segment
        self.pools: dict[int, protocol.PoolInfo] = {}  # a mapped buffer must know its pool even with no daemon

    def grant(self, segment: int, mapping: bool, registering: bool = False) -> tuple[protocol.SegmentGrant, int]:
        """A segment's description, and a descriptor that the caller closes."""
        try:
            grant = self._link.call(protocol.GrantSegment(segment, mapping, registering))
            return grant, self._link.fetch(grant.grant)
        except Unreachable:
            raise
        except DaemonUnavailable as error:
            if self._link.has_ended(within=0.1):
                raise BufferLost(f"{error}, and took this buffer with it") from None
            raise

    def _turn(self, segment: int) -> Turn:
        return self._turns.setdefault(segment, Turn(self._link.ping))

    def map(self, segment: int, readonly: bool) -> SegmentMapping:
        key = 2 * segment + readonly
        with self._turn(segment):
            if key not in self._mappings:
                grant, fd = self.grant(segment, mapping=True)
                try:
                    self._add(key, grant, fd, readonly)
                except Exception as error:
                    vars(error)["while_mapping"] = True  # so that an item is not blamed for a lack of memory
                    raise
                finally:
                    os.close(fd)
            return self._mappings[key]

    def file_of(self, segment: int) -> File:
        """For private mappings and caches. It stays open as long as a mapping would, so that the next asks nobody."""
        with self._turn(segment):
            if segment not in self._files or not self._files[segment].is_open():
                self._files[segment] = File(self.grant(segment, mapping=True)[1])
            return self._files[segment]

    def close_files(self) -> None:
        self._files.clear()

    def _add(self, key: int, grant: protocol.SegmentGrant, fd: int, readonly: bool) -> None:
        backing, self.pools[grant.pool.id] = BACKINGS[grant.pool.backing], grant.pool
        region = backing.map(grant, fd, readonly)
        mapping = SegmentMapping(key // 2, region, grant, readonly)
        if region.gpu is not None:
            try:
                self._fences.begin(region.gpu)
            except BaseException:
                mapping.close()
                raise
            mapping.device_address = region.address
        self._mappings.update(dict.fromkeys((key,) if backing.maps_readonly else (key, key ^ 1), mapping))
        if not _is_lazy.get():
            mapping.populate()

    def pin(self, mapping: SegmentMapping) -> None:
        with self._turn(mapping.segment):
            if mapping.pinnable and not _is_lazy.get():
                self._fences.begin(gpu := driver.current_device())
                mapping.populate()
                try:
                    mapping.device_address = mapping.device_address or mapping.register(mapping.address, gpu)
                except IpcMemError as error:
                    log.warning("cannot pin a segment, so copies from it will be slow: %s", error)
                mapping.pinnable = False

    def land(self, segment: int, gpu: int) -> None:
        """Lets the GPU copy into a host pool's segment while the CPU goes on.

        That takes a second mapping. If CUDA knew the one that users see, their own copies from it would become
        asynchronous too, and no fence guards a host buffer.
        """
        with self._turn(segment):
            mapping = self.map(segment, False)
            if mapping.second is not None or mapping.kind != "host" or mapping.has_holes:
                return
            grant, fd = self.grant(segment, mapping=True, registering=True)
            try:
                if grant.has_holes:
                    mapping.has_holes = True
                    return
                mapping.second = pages.map_file(fd, grant.size)
            finally:
                os.close(fd)
            try:
                mapping.landing = mapping.register(mapping.second.address, gpu)
            except IpcMemError as error:
                log.warning("cannot pin a segment, so copies from a GPU into it will wait: %s", error)

    def unmap(self, segment: int) -> None:
        """Nothing refers to a retired segment, so nobody can be mapping or using it. `tend` does the rest."""
        self._retired[segment] = 0, 0

    def tend(self) -> bool:
        """The background thread's round. Returns whether a segment still waits."""
        for segment, (tries, due) in list(self._retired.items()):
            keys = 2 * segment, 2 * segment + 1
            if time.monotonic() < due:
                continue
            if not all(self._mappings[key].leave_gpu() for key in keys if key in self._mappings):
                self._retired[segment] = tries + 1, time.monotonic() + _BUSY_SECONDS
                if tries == _PATIENT_TRIES:
                    self._link.tell(protocol.StillBusy(segment))
                continue
            for mapping in {self._mappings.pop(key) for key in keys if key in self._mappings}:
                mapping.close()
            del self._retired[segment]
            self._turns.pop(segment, None)
            self._files.pop(segment, None)
            self._link.tell(protocol.Unmapped(segment))
        return bool(self._retired)

    def unmap_unused(self) -> None:
        for mapping in set(self._session.pop_unused_mappings()):
            while not mapping.leave_gpu():
                self._fences.tender.tend()
                time.sleep(_BUSY_SECONDS)
            mapping.close()
