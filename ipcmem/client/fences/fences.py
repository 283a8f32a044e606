"""Sets up a process's fences, and chooses those that a call needs. The native core issues them."""

import contextlib
import copy
import math
import mmap
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from ipcmem import protocol
from ipcmem.backing import memfd, pages
from ipcmem.client.fences import order, tending
from ipcmem.client.gpu import own_streams, torch_captures
from ipcmem.client.gpu.contexts import active_devices, capture_in_progress, declare_capture
from ipcmem.client.gpu.streams import is_idle, stream_id
from ipcmem.client.references.base_session import BaseSession, sessions
from ipcmem.client.references.fencer import Fencer, Lease
from ipcmem.client.references.reference import Reference
from ipcmem.client.transport.limits import Limit, Turn
from ipcmem.client.transport.link import Link
from ipcmem.errors import IpcMemError
from ipcmem.interop import foreign
from ipcmem.system import driver

_KEPT_STREAMS = 64  # beyond so many, a new stream takes the counter of an idle one


class Fences:
    def __init__(self, session: BaseSession, link: Link) -> None:
        self._session, self._link = session, link
        self._lock = Turn(link.ping)
        self._narrow: dict[tuple[int, ...], Fencer] = {}
        self.tender, self._is_under_mps = tending.Tender(session), False
        self._gpu = 0  # of the side stream

    # Fencers

    def _new_fencer(self, gpu: int) -> Fencer:
        index = self._link.call(protocol.GrantCounter())
        page, offset = divmod(index * protocol.COUNTER_BYTES, mmap.PAGESIZE)
        # A mapping of its own, kept for good: the driver may do as it likes with a range that it has pinned.
        region = pages.map_file(self._link.ledger_fd, mmap.PAGESIZE, offset=page * mmap.PAGESIZE)
        return self._add_fencer(index, memfd.pin(region.address, mmap.PAGESIZE, gpu) + offset)

    def _add_fencer(self, index: int, address: int) -> Fencer:
        self._session.fencers.append(fencer := Fencer(self._session, index, address))
        return fencer

    def begin(self, gpu: int) -> None:
        """Before GPU work can touch a buffer."""
        torch_captures.watch_torch()
        with self._lock:
            if self._session.fencer is None:
                driver.require(gpu, *driver.FOR_FENCES)
                if driver.attribute("MPS_ENABLED", gpu):
                    self.declare_mps()
                fencer, self._gpu = self._new_fencer(gpu), gpu
                self._session.watcher = self._add_fencer(self._link.call(protocol.GrantCounter()), 0)
                self._session.fencer = fencer
                _finish_before_exit()
                if own_streams.prepare(gpu):
                    self.side_stream()

    def declare_mps(self) -> None:
        """There a killed process's kernels may run on, and the daemon must not hand its blocks out again."""
        self._link.call(protocol.KernelsMayOutlive(True))
        self._is_under_mps = True

    def side_stream(self, gpu: int | None = None) -> int:
        """Gives the wide fencer its stream. Copies share that where they can, which spares them a wait."""
        assert self._session.fencer is not None
        self._session.fencer.bind(self._gpu, own_streams.side(self._gpu), 0, None, True)
        return own_streams.side(self._gpu if gpu is None else gpu)

    def watcher(self) -> Fencer | None:
        if self._session.watcher is None and (gpus := active_devices()):
            self.begin(gpus[0])
        return self._session.watcher

    def lease(self, stream: object, gpu: int | None = None) -> Lease:
        """A stream's own fencer: on a shared counter, a slow stream's fence would hold up a quick one's.

        `gpu` says whose default stream is meant, if it is one.
        """
        handle = foreign.stream_handle(stream) or driver.LEGACY_STREAM
        key: tuple[int, ...] = (handle,)
        if handle <= driver.PER_THREAD_STREAM:
            gpu = foreign.default_streams_gpu(stream) if gpu is None else gpu
            key = handle, gpu, threading.get_ident() * (handle == driver.PER_THREAD_STREAM)
        with self._lock:
            fencer = self._fencer_for(key, handle)
            if fencer is None:
                gpu = key[1] if key[1:] else driver.gpu_of_stream(handle)
                fencer = self._spare_fencer(gpu)
                identity = 0 if handle == driver.LEGACY_STREAM else stream_id(gpu, handle)
                fencer.bind(gpu, handle, identity, stream, False)
                self._narrow[key] = fencer
            elif _is_better_owner(stream, fencer):
                fencer.bind(fencer.device, handle, fencer.stream_id, stream, False)
            return Lease(fencer, handle)

    def _fencer_for(self, key: tuple[int, ...], handle: int) -> Fencer | None:
        """None if the handle is new, or is another stream's now."""
        fencer = self._narrow.get(key)
        if fencer is None:
            return None
        fencer.watch_if_closed()
        if not fencer.watches and fencer.stream_id and stream_id(fencer.device, handle) not in (0, fencer.stream_id):
            fencer.watch()
        if not fencer.watches:
            return fencer
        self._narrow[(~fencer.index,)] = self._narrow.pop(key)
        return None

    def _spare_fencer(self, gpu: int) -> Fencer:
        self.begin(gpu)
        driver.primary_context(gpu)
        for key, fencer in self._narrow.items():
            if (fencer.watches or len(self._narrow) >= _KEPT_STREAMS) and not fencer.users and not fencer.busy:
                return self._narrow.pop(key)
        return self._new_fencer(gpu)

    def narrow(self, reference: Reference, stream: object, device: str | None) -> None:
        if foreign.stream_handle(stream) == driver.PER_THREAD_STREAM:
            reference.use_fencer(None)  # it would mean another stream on the thread that sends or drops
        else:
            lease = self.lease(stream, driver.ordinal_of(device) if device else None)
            reference.use_fencer(lease.fencer)

    # Orders

    def every_stream(self) -> order.Order:
        return order.Order(self)

    def order_for(self, references: list[Reference], sources: list[Any] | None = None) -> order.Order:
        return order.default_order(self, references, sources or [])

    def order_on(self, stream: object) -> order.OneStream | None:
        """None for a default stream in a process that does not use CUDA."""
        if active_devices():
            return order.OneStream(self, stream)
        if (handle := foreign.stream_handle(stream)) > driver.PER_THREAD_STREAM:
            raise ValueError(f"stream must be one of this process's, and {handle:#x} is not: it has not started CUDA")
        return None

    def for_send(self, references: list[Reference], is_wide: bool) -> tuple[int, ...]:
        if not is_wide and not (chosen := self.order_for(references)).is_wide:
            return chosen.fences()
        assert self._session.fencer is not None
        if self._session.fencer.watches:
            self.side_stream()
        return (self._session.fencer.fence_to_send(),)

    def cover(self, references: list[Reference], is_sent: bool = True, all_work: bool = False) -> tuple[int, ...]:
        """Fences for this process's work on those buffers. With `all_work`, also where it can have had none."""
        narrowed = {r.narrow for r in references if r.narrow and (all_work or r.fencer())}
        fences = tuple(order.issue(fencer, is_sent) for fencer in narrowed)
        if (all_work and not narrowed) or any(r.fencer() and not r.narrow for r in references):
            fences += self.order_for(references).fences(is_sent)
        return fences

    def wait(self, fences: tuple[int, ...]) -> None:
        for fence in fences:
            while not self._session.wait_for_fence(fence, time.monotonic() + tending.HELD_UP_SECONDS):
                self.tender.explain()

    def prepare_exit(self) -> None:
        """Exiting would cut short the GPU work that receivers wait for."""
        for fencer in self._session.fencers:
            if fencer.last_sent:
                with contextlib.suppress(IpcMemError):
                    self._session.wait_for_fence(fencer.last_sent, math.inf)
        self._session.collect()
        if self._is_under_mps and is_idle():
            with contextlib.suppress(IpcMemError), Limit(0, IpcMemError):
                self._link.call(protocol.KernelsMayOutlive(False))


def _is_better_owner(stream: object, fencer: Fencer) -> bool:
    """An object keeps its stream alive, or tells that it is closed. A bare handle does neither."""
    if stream is fencer.stream_owner or isinstance(stream, int):
        return False
    return isinstance(fencer.stream_owner, int) or not (fencer.users or fencer.postponed)


def _flush() -> None:
    for session in list(sessions.values()):
        for fencer in session.fencers:
            fencer.flush()


def synchronize() -> None:
    """Waits until all the GPU work that this process has queued has finished. Never starts CUDA.

    Sending a buffer needs no such call. It is for a worker that fills a buffer and then says so some other way.
    """
    if capture_in_progress():
        raise RuntimeError("cannot synchronize during a CUDA graph capture")
    _flush()
    for error in tending.await_contexts():
        raise copy.copy(error)
    for session in list(sessions.values()):
        session.collect()


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Postpones every fence in this process until the block ends, so that none can ruin a graph capture."""
    pid = os.getpid()
    declare_capture(1)
    try:
        yield
    finally:
        if os.getpid() == pid:  # a forked child starts with none
            declare_capture(-1)
            _flush()


def _await_sent() -> None:
    for session in list(sessions.values()):
        if session.fencers:
            session.fences.prepare_exit()


def _finish_before_exit() -> None:
    """Only this hook runs after a multiprocessing.Queue's feeder has flushed, and in children too."""
    from multiprocessing import util

    def register(_: object = None) -> None:
        util.Finalize(None, _await_sent, exitpriority=-100)

    register()
    util.register_after_fork(_await_sent, register)  # a spawned child clears its hooks after loading its arguments
