"""Sets up a process's fences and looks after them. The native core issues them."""

import contextlib
import copy
import logging
import math
import mmap
import os
import time
from collections.abc import Iterator

from ipcmem import driver, protocol
from ipcmem.backing import memfd
from ipcmem.client import native
from ipcmem.client.fences import captures
from ipcmem.client.link import Link
from ipcmem.errors import IpcMemError
from ipcmem.interop import foreign

log = logging.getLogger("ipcmem")

_NOT_READY = 600
_CAPTURE_ERRORS = range(900, 909)
_STALL_SECONDS = 0.05  # without progress, before asking the driver whether the work has faulted
_QUIET_SECONDS = 0.02  # without a capture, before the background thread issues a postponed fence


class Fences:
    def __init__(self, session: native.Session, link: Link) -> None:
        self._session, self._link = session, link
        self._lock = native.Turn(link.ping)
        self._narrow: dict[tuple[int, int], native.Fencer] = {}
        self._progress: dict[native.Fencer, tuple[int, float]] = {}
        self._last_capture = 0.0

    def _new_fencer(self, gpu: int) -> native.Fencer:
        index = self._link.call(protocol.GrantCounter())
        page, offset = divmod(index * protocol.COUNTER_BYTES, mmap.PAGESIZE)
        # A mapping of its own, kept for good: the driver may do as it likes with a range that it has pinned.
        region = memfd.map_file(self._link.ledger_fd, mmap.PAGESIZE, offset=page * mmap.PAGESIZE)
        return native.Fencer(self._session, index, memfd.pin(region.address, mmap.PAGESIZE, gpu) + offset)

    def wide(self, gpu: int) -> native.Fencer:
        """The fencer that covers all this process's GPU work."""
        captures.watch_torch()
        with self._lock:
            if self._session.fencer is None:
                fencer = self._new_fencer(gpu)
                fencer.bind(int(driver.primary_context(gpu)), driver.new_stream(gpu), None, True)
                self._session.fencer = fencer
                _finish_before_exit()
            return self._session.fencer

    def narrow(self, reference: native.Reference, stream: object, device: str | None) -> None:
        handle = foreign.stream_handle(stream)
        if handle == driver.PER_THREAD_STREAM:
            reference.use_fencer(None)  # it would mean another stream on the thread that sends or drops
            return
        gpu = driver.ordinal_of(device) if device else driver.current_device()
        with self._lock:
            fencer = self._narrow.get((handle, gpu))
            if fencer is not None:
                fencer.widen_if_closed()
            if fencer is not None and fencer.wide:  # the handle is another stream's now
                self._narrow[~fencer.index, gpu], fencer = self._narrow.pop((handle, gpu)), None
            if fencer is None:
                self.wide(gpu)
                idle = next((key for key, old in self._narrow.items() if not old.users and not old.busy), None)
                fencer = self._new_fencer(gpu) if idle is None else self._narrow.pop(idle)
                fencer.bind(int(driver.primary_context(gpu)), handle, stream, False)
                self._narrow[handle, gpu] = fencer
            elif not isinstance(stream, int) and (isinstance(fencer.stream_owner, int) or not fencer.users):
                fencer.bind(fencer.context, handle, stream, False)
            reference.use_fencer(fencer)

    def finish(self, reference: native.Reference, quietly: bool = False) -> None:
        """Waits for this process's own GPU work on a buffer. With `quietly`, its failure will do as an end."""
        if fencer := reference.fencer():
            with contextlib.suppress(*[IpcMemError] * quietly):
                self._session.wait_for_fence(fencer.fence(), math.inf)

    def tend(self) -> bool:
        """The background thread's round. Returns whether anything is still pending."""
        self._session.collect()
        if self._session.fencers:
            captures.watch_torch()
        busy = [fencer for fencer in self._session.fencers if fencer.busy]
        now = time.monotonic()
        if busy and native.capture_in_progress():
            self._last_capture = now
        elif now - self._last_capture >= _QUIET_SECONDS:
            for fencer in busy:
                self._tend(fencer, now)
        return bool(busy or self._session.draining)

    def _tend(self, fencer: native.Fencer, now: float) -> None:
        reached, since = self._progress.get(fencer, (-1, now))
        if fencer.reached != reached:
            self._progress[fencer] = fencer.reached, now
            since = now
        if fencer.postponed:
            fencer.flush()
        error = 0 if fencer.error in _CAPTURE_ERRORS else fencer.error
        if not error and now - since >= _STALL_SECONDS:
            self._progress[fencer] = fencer.reached, now
            error = self._device_error()
        if error and not fencer.broken:
            log.error("this process's GPU work failed with CUDA error %d, so its buffers arrive incomplete", error)
        if error or fencer.broken:
            fencer.fail(_await_contexts)

    def _device_error(self) -> int:
        assert self._session.fencer is not None
        for gpu in native.active_devices():
            try:
                with driver.context(gpu):
                    (result,) = driver.api().cuStreamQuery(self._session.fencer.stream)
            except driver.CudaError as error:
                return error.code
            if result not in (0, _NOT_READY, *_CAPTURE_ERRORS):
                return int(result)
        return 0


def _await_contexts() -> list[IpcMemError]:
    """Returns once no work is running on any GPU, with the errors of those where it failed."""
    errors = []
    for gpu in native.active_devices():
        try:
            with driver.context(gpu):
                driver.call("cuCtxSynchronize")
        except IpcMemError as error:
            errors.append(copy.copy(error))  # without its traceback, which has this list
    return errors


def _flush() -> None:
    for session in list(native.sessions.values()):
        for fencer in session.fencers:
            fencer.flush()


def synchronize() -> None:
    """Waits until all the GPU work that this process has queued has finished. Never starts CUDA.

    Sending a buffer needs no such call. It is for a worker that fills a buffer and then says so some other way.
    """
    if native.capture_in_progress():
        raise RuntimeError("cannot synchronize during a CUDA graph capture")
    _flush()
    for error in _await_contexts():
        raise copy.copy(error)
    for session in list(native.sessions.values()):
        session.collect()


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Postpones every fence in this process until the block ends, so that none can ruin a graph capture."""
    pid = os.getpid()
    native.declare_capture(1)
    try:
        yield
    finally:
        if os.getpid() == pid:  # a forked child starts with none
            native.declare_capture(-1)
            _flush()


def _await_sent() -> None:
    """Exiting would cut short the GPU work that receivers wait for."""
    for session in list(native.sessions.values()):
        for fencer in session.fencers:
            if fencer.last_sent:
                with contextlib.suppress(IpcMemError):
                    session.wait_for_fence(fencer.last_sent, math.inf)
        session.collect()


def _finish_before_exit() -> None:
    """Only this hook runs after a multiprocessing.Queue's feeder has flushed, and in children too."""
    from multiprocessing import util

    def register(_: object = None) -> None:
        util.Finalize(None, _await_sent, exitpriority=-100)

    register()
    util.register_after_fork(_await_sent, register)  # a spawned child clears its hooks after loading its arguments
