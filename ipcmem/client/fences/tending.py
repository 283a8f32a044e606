"""The background thread's work on fences: it issues the postponed ones, and looks into those that stall."""

import copy
import logging
import time

from ipcmem.client.gpu import own_streams, torch_captures
from ipcmem.client.gpu.contexts import active_devices, capture_in_progress
from ipcmem.client.gpu.streams import query_stream
from ipcmem.client.references.base_session import BaseSession
from ipcmem.client.references.fencer import Fencer
from ipcmem.errors import IpcMemError
from ipcmem.system import driver

log = logging.getLogger("ipcmem")

_UNKNOWN_ERROR = 999
_CAPTURE_ERRORS = range(900, 909)
_STALL_SECONDS = 0.05  # without progress, before asking the driver whether the work has faulted
_QUIET_SECONDS = 0.02  # without a capture, before the background thread issues a postponed fence
HELD_UP_SECONDS = 10.0


class Tender:
    def __init__(self, session: BaseSession) -> None:
        self._session = session
        self._progress: dict[Fencer, tuple[int, float]] = {}
        self._awaited: dict[Fencer, tuple[int, float]] = {}  # a fence that was sent, and when we saw it
        self._last_capture = 0.0
        self._has_explained = False

    def explain(self) -> None:
        if not self._has_explained:
            self._has_explained = True
            log.warning(
                "a send has waited %g s for this process's own GPU work, such as an endless kernel or a pending "
                "collective. By default it follows other streams too: pass stream= to follow only one",
                HELD_UP_SECONDS,
            )

    def tend(self) -> bool:
        """The background thread's round. Returns whether anything is still pending."""
        self._session.collect()
        if self._session.fencers:
            torch_captures.watch_torch()
        busy = [fencer for fencer in self._session.fencers if fencer.busy]
        now = time.monotonic()
        if busy and capture_in_progress():
            self._last_capture = now
        elif now - self._last_capture >= _QUIET_SECONDS:
            for fencer in busy:
                self._tend(fencer, now)
        return bool(busy or self._session.draining)

    def _tend(self, fencer: Fencer, now: float) -> None:
        reached, since = self._progress.get(fencer, (-1, now))
        if fencer.reached != reached:
            self._progress[fencer] = fencer.reached, now
            since = now
        if fencer.postponed:
            fencer.flush()
        error = 0 if fencer.error in _CAPTURE_ERRORS else fencer.error
        if not error and now - since >= _STALL_SECONDS:
            self._progress[fencer] = fencer.reached, now
            error = _device_error()
            self._time_sends(fencer, now)
        if error and not any(other.broken for other in self._session.fencers):
            log.error("this process's GPU work failed with CUDA error %d, so its buffers arrive incomplete", error)
        if error or fencer.broken:
            fencer.fail(await_contexts)

    def _time_sends(self, fencer: Fencer, now: float) -> None:
        fence, since = self._awaited.get(fencer, (0, now))
        if not fence or fencer.has_reached(fence):
            self._awaited[fencer] = fencer.last_sent, now
        elif now - since >= HELD_UP_SECONDS:
            self.explain()


def _device_error() -> int:
    for gpu in active_devices():
        try:
            result = query_stream(gpu, own_streams.any_made(gpu))
        except IpcMemError:
            return _UNKNOWN_ERROR
        if result not in (0, driver.NOT_READY, *_CAPTURE_ERRORS):
            return result
    return 0


def await_contexts() -> list[IpcMemError]:
    """Returns once no work is running on any GPU, with the errors of those where it failed."""
    errors = []
    for gpu in active_devices():
        try:
            with driver.context(gpu):
                driver.call("cuCtxSynchronize")
        except IpcMemError as error:
            errors.append(copy.copy(error))  # without its traceback, which has this list
    return errors
