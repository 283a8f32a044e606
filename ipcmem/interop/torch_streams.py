"""Which streams a torch program has made current, and whether it has joined an NCCL group.

Only what Python makes current is noted. NCCL makes its own streams current from C++, and those must stay out.
"""

import ctypes
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

Key: TypeAlias = tuple[int, int]  # a GPU, and a stream's handle

_PER_THREAD_STREAM = 2

has_joined_nccl = False
has_lost_track = False  # of a stream that no other thread can follow
has_unseen_work = False  # on another library's stream, or from before the watch began

# After each switch, with the stream if `made_current` did not have it until now.
listeners: list[Callable[[Key | None], None]] = []

# Another library may destroy its stream once torch has left it, so an event stands for the work that it had then.
left_behind: dict[Key, Any] = {}

_torchs_own: set[Key] = set()  # which are never destroyed


class _Thread:
    """Its current streams, other than the default ones."""

    def __init__(self) -> None:
        self.current: dict[int, tuple[int, bool]] = {}  # by GPU: the handle, and whether it is another library's

    def __del__(self) -> None:
        global has_lost_track
        has_lost_track |= any(is_external for _, is_external in self.current.values())


_local = threading.local()
_threads: "list[weakref.ref[_Thread]]" = []


def current_anywhere() -> list[Key]:
    """On any thread, other than the default ones."""
    threads = [thread for alive in tuple(_threads) if (thread := alive())]
    return [(gpu, handle) for thread in threads for gpu, (handle, _) in tuple(thread.current.items())]


def made_current() -> set[Key]:
    """Those that are safe to use. The default ones are not among them."""
    return {*_torchs_own, *current_anywhere()} if _threads else set(_torchs_own)


def is_scripted() -> bool:
    """Whether TorchScript has compiled a `with torch.cuda.stream`. It switches streams where we cannot see."""
    torch = sys.modules["torch"]
    return torch.cuda.StreamContext in torch.jit._state._script_classes


def _note_current(torch: Any) -> None:
    global has_lost_track, has_unseen_work
    if (thread := getattr(_local, "thread", None)) is None:
        thread = _local.thread = _Thread()
        _threads.append(weakref.ref(thread, _threads.remove))
    new = None
    for gpu in {torch._C._cuda_getDevice(), *thread.current}:
        handle, (before, was_external) = torch._C._cuda_getCurrentRawStream(gpu), thread.current.get(gpu, (0, False))
        if handle == before:
            continue
        if was_external and has_joined_nccl:
            _leave(torch, gpu, before)
        if not handle:
            del thread.current[gpu]
            continue
        is_external = (gpu, handle) not in _torchs_own and torch._C._cuda_getCurrentStream(gpu)[0] == handle
        thread.current[gpu] = handle, is_external
        new = new if (gpu, handle) in _torchs_own else (gpu, handle)
        has_lost_track |= handle == _PER_THREAD_STREAM
        has_unseen_work |= is_external
        if not is_external:
            _torchs_own.add((gpu, handle))
    for listener in listeners:
        listener(new)


def _leave(torch: Any, gpu: int, handle: int) -> None:
    from ipcmem.system import driver

    with driver.context(gpu):
        if not driver.call("cuStreamIsCapturing", handle):
            left_behind[gpu, handle] = torch.cuda.ExternalStream(handle, gpu).record_event()


def _noting(torch: Any, switch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(switch)
    def switch_and_note(*arguments: Any, **options: Any) -> Any:
        result = switch(*arguments, **options)
        if torch.cuda._initialized:
            _note_current(torch)
        return result

    return switch_and_note


def _watch_with_blocks(torch: Any) -> None:
    """`torch.Stream` is a C type, which refuses setattr. The C API allows this for methods that have no slot."""
    (methods,) = gc.get_referents(vars(torch.Stream))
    methods.update({name: _noting(torch, methods[name]) for name in ("__enter__", "__exit__") if name in methods})
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Stream))


def _watch_groups(torch: Any, group: Any) -> None:
    """Every way to join makes one of these, also those that pass `init_process_group` by."""
    make = group.__init__

    def __init__(*arguments: Any, **options: Any) -> None:
        global has_joined_nccl
        if has_unseen_work and not has_joined_nccl:
            torch.cuda.synchronize()  # no collective can be pending yet, and no send could follow that work later
        make(*arguments, **options)
        has_joined_nccl = True

    group.__init__ = __init__


def watch(torch: Any, existing: list[Any]) -> None:
    """Any stream among the `existing` objects may have been current already."""
    global has_joined_nccl, has_unseen_work
    if not hasattr(torch._C, "_cuda_setStream"):
        return
    for name in {"_cuda_setStream", "_accelerator_setStream"} & set(vars(torch._C)):
        setattr(torch._C, name, _noting(torch, getattr(torch._C, name)))
    _watch_with_blocks(torch)
    if hasattr(torch.distributed, "ProcessGroupNCCL"):
        _watch_groups(torch, torch.distributed.ProcessGroupNCCL)
        has_joined_nccl = any(
            "nccl" in each for each in torch.distributed.distributed_c10d._world.pg_backend_config.values()
        )
    if torch.cuda._initialized:
        _note_current(torch)
    for stream in existing:
        if issubclass(type(stream), torch.Stream) and stream.device.type == "cuda" and stream.stream_id:
            has_unseen_work = True
            if (handle := handle_of(stream)) != stream.stream_id:
                _torchs_own.add((stream.device_index, handle))


def handle_of(stream: Any) -> int:
    """A bare `torch.Stream` does not tell it in every release."""
    named = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    return int(sys.modules["torch"].cuda.Stream(**named).cuda_stream)
