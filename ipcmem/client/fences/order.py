"""The streams that one send follows. "Ordering" in docs/design.md gives the reasons."""

import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from ipcmem.client.gpu import own_streams
from ipcmem.client.gpu.contexts import active_devices, capture_in_progress, is_capturing
from ipcmem.client.gpu.streams import await_event, follow_all, follow_stream, is_pending, query_stream, record_event
from ipcmem.client.references.fencer import Fencer, Lease
from ipcmem.client.references.reference import Reference, locate
from ipcmem.interop import foreign, torch, torch_exports, torch_streams
from ipcmem.interop.torch_streams import Key
from ipcmem.system import driver

CAPTURING = "cannot copy a GPU array from a stream that is capturing a graph: end the capture first"

RunCopies: TypeAlias = Callable[[Fencer, int, list[Any]], int]  # queues them on a stream, and returns the fence


class Fencing(Protocol):
    def watcher(self) -> Fencer | None: ...
    def lease(self, stream: object, gpu: int | None = None) -> Lease: ...
    def wait(self, fences: tuple[int, ...]) -> None: ...


def issue(fencer: Fencer, is_sent: bool) -> int:
    return fencer.fence_to_send() if is_sent else fencer.fence()


class Order:
    """Every stream. The native core makes such a send by itself, and this class serves the calls that wait."""

    is_wide = True
    is_this_threads = False  # no other can use it

    def __init__(self, fencing: Fencing) -> None:
        self._fencing = fencing

    def fences(self, is_sent: bool = True) -> tuple[int, ...]:
        """For the work that these streams have now. No stream waits for them."""
        watcher = self._fencing.watcher()
        return () if watcher is None else (issue(watcher, is_sent),)

    def finish(self) -> None:
        """Waits on the CPU for that work. Beside a capture it can wait only for this thread's streams."""
        if not capture_in_progress():
            return self._fencing.wait(self.fences(False))
        for gpu, stream in self._beside_a_capture():
            if not is_capturing(gpu, stream):
                with driver.context(gpu):
                    driver.call("cuStreamSynchronize", stream)

    def _beside_a_capture(self) -> list[Key]:
        return [(gpu, stream) for gpu in active_devices() for stream in foreign.current_streams(gpu)]

    def precede(self, gpu: int, stream: int) -> None:
        """Makes a stream wait for that work."""
        follow_all(gpu, stream)

    def free_stream(self, gpu: int) -> int:
        return own_streams.free(gpu)

    def source_stream(self, gpu: int, array: object) -> int:
        """On which to read an array after `finish`."""
        found = foreign.describe(array, self.free_stream).stream if capture_in_progress() else None
        return self.free_stream(gpu) if found is None else found


_copying = threading.Lock()
_last_copies: dict[int, int] = {}  # by GPU, an event. Each copy follows the one before.


class TorchsStreams(Order):
    """Those that the program has made current, and the default ones. That leaves out NCCL's."""

    is_wide = False

    def _streams(self) -> set[Key]:
        gpus = active_devices()
        own = {(gpu, stream) for gpu in gpus for stream in (driver.LEGACY_STREAM, torch.current_stream(gpu))}
        return own | torch_streams.made_current()

    def _await_left_behind(self, gpu: int, stream: int) -> None:
        for event in list(torch_streams.left_behind.values()):
            if is_pending(event.cuda_event):
                await_event(gpu, stream, event.cuda_event)

    def fences(self, is_sent: bool = True) -> tuple[int, ...]:
        for gpu in {gpu for gpu, _ in tuple(torch_streams.left_behind)}:
            self._await_left_behind(gpu, torch.current_stream(gpu))
        busy = [self._fencing.lease(stream, gpu) for gpu, stream in self._streams() if query_stream(gpu, stream)]
        return tuple(issue(lease.fencer, is_sent) for lease in busy)

    def precede(self, gpu: int, stream: int) -> None:
        self._await_left_behind(gpu, stream)
        for other in self._streams() - {(gpu, stream)}:
            follow_stream(gpu, stream, *other)

    def can_copy_on(self, gpu: int) -> bool:
        return not capture_in_progress()

    def copy(self, gpu: int, run_on: RunCopies, copies: list[Any]) -> None:
        """The current stream waits for the others and copies, and they then wait for it."""
        stream = torch.current_stream(gpu)
        lease = self._fencing.lease(stream, gpu)
        with _copying:
            self.precede(gpu, stream)
            run_on(lease.fencer, stream, copies)
            event = _last_copies[gpu] = record_event(gpu, stream, _last_copies.get(gpu, 0))
            for other in self._streams() - {(gpu, stream)}:
                await_event(*other, event)


class OneStream(Order):
    is_wide = False

    def __init__(self, fencing: Fencing, stream: object, gpu: int | None = None) -> None:
        self._fencing, self._lease = fencing, fencing.lease(stream, gpu)
        self.key = self._gpu, self._stream = self._lease.fencer.device, self._lease.stream
        self._sent: tuple[int, ...] = ()
        self.is_this_threads = self._stream == driver.PER_THREAD_STREAM

    def fences(self, is_sent: bool = True) -> tuple[int, ...]:
        if not is_sent:
            return (self._lease.fencer.fence(),)
        self._sent = self._sent or (self._lease.fencer.fence_to_send(),)
        return self._sent

    def keep(self, obj: object) -> None:
        """Until the work that the send follows has finished."""
        self._lease.fencer.keep(obj, self.fences()[0])

    def fenced(self, reference: Reference) -> Reference:
        """The reference to send in its place, which follows this stream, and one that `use_stream` has named."""
        fencer = reference.fencer()
        if fencer is None:
            return reference
        is_other = fencer is reference.narrow and fencer is not self._lease.fencer
        return reference.twin(self.fences() + ((fencer.fence_to_send(),) if is_other else ()))

    def _beside_a_capture(self) -> list[Key]:
        return [self.key]

    def free_stream(self, gpu: int) -> int:
        return own_streams.free(gpu, self._stream if gpu == self._gpu else driver.LEGACY_STREAM)

    def source_stream(self, gpu: int, array: object) -> int:
        return self._stream if gpu == self._gpu else self.free_stream(gpu)

    def can_copy_on(self, gpu: int) -> bool:
        if is_capturing(self._gpu, self._stream):
            raise RuntimeError(CAPTURING)
        return gpu == self._gpu

    def copy(self, gpu: int, run_on: RunCopies, copies: list[Any]) -> None:
        self._sent = (run_on(self._lease.fencer, self._stream, copies),)


def _is_torchs(array: Any) -> bool:
    storage = torch.storage_under(array)
    if storage is None or torch_exports.is_exported(storage):
        return False
    if found := locate(storage.data_ptr()):
        return not found[0].is_beyond_torch
    return bool(storage.device.type == "cpu" or storage.resizable())  # otherwise another library has lent it


def default_order(fencing: Fencing, references: list[Reference], sources: list[Any]) -> Order:
    """For an item with these buffers, and these private arrays that GPU work may be writing."""
    is_torchs = (
        torch_streams.has_joined_nccl
        and not (torch_streams.has_lost_track or torch_streams.is_scripted())
        and not any(reference.is_beyond_torch for reference in references)
        and all(map(_is_torchs, sources))
        and not capture_in_progress()
    )
    return TorchsStreams(fencing) if is_torchs else Order(fencing)


def _follow_last_copies(new: Key | None) -> None:
    """A stream that was not known at the time."""
    for event in list(_last_copies.values()):
        if new and is_pending(event) and not is_capturing(*new):
            await_event(*new, event)


def _note_export(storage: Any) -> None:
    if storage.device.type == "cuda" and (found := locate(storage.data_ptr())):
        found[0].note_beyond_torch()


torch_streams.listeners.append(_follow_last_copies)
torch_exports.listeners.append(_note_export)
