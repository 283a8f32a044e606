"""Whose fault an error is that comes between taking an item and handing it over."""

import _signal  # type: ignore[import-not-found]
import enum
import errno
import mmap
import signal
import traceback
from typing import Any

from ipcmem.errors import Unreachable
from ipcmem.settings.sizes import MiB
from ipcmem.system.descriptors import require_spare

_SPARE_DESCRIPTORS = 3
_SPARE_BYTES = 16 * MiB

_handlers: set[object] = set()  # the code of each function that is, or has been, a signal handler


class Blame(enum.Enum):
    RECEIVER = enum.auto()  # its trouble will pass
    UNCLEAR = enum.auto()
    ITEM = enum.auto()


def _causes(error: BaseException | None, raised_before: BaseException | None) -> list[BaseException]:
    """Libraries wrap errors. What the caller was handling already is no cause."""
    causes: list[BaseException] = []
    while error is not None and error is not raised_before and len(causes) < 16:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _note_handler(number: int) -> None:
    handler: Any = signal.getsignal(number)
    handler = getattr(handler, "func", handler)  # of a partial
    _handlers.add(getattr(handler if hasattr(handler, "__code__") else type(handler).__call__, "__code__", None))


def _replace_handler(number: int, handler: Any, replace: Any = _signal.signal) -> Any:
    """A handler may uninstall itself before it raises."""
    _note_handler(number)
    return replace(number, handler)


def is_interruption(error: BaseException, raised_before: BaseException | None = None) -> bool:
    """Whether it is Ctrl-C, or comes from another signal's handler."""
    for number in range(1, signal.NSIG):
        _note_handler(number)
    frames = (frame for cause in _causes(error, raised_before) for frame, _ in traceback.walk_tb(cause.__traceback__))
    return isinstance(error, KeyboardInterrupt) or any(frame.f_code in _handlers for frame in frames)


def _is_receivers(error: BaseException) -> bool:
    return (
        isinstance(error, Unreachable)
        or (isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE))
        or (_lacks_memory(error) and hasattr(error, "while_mapping"))
    )


def _lacks_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def _is_short(size: int) -> bool:
    """Libraries report a shortage in words of their own, so look at the process."""
    try:
        require_spare(_SPARE_DESCRIPTORS)
        mmap.mmap(-1, _SPARE_BYTES + size, mmap.MAP_PRIVATE).close()
    except OSError:
        return True
    return False


def blame_for(error: BaseException, raised_before: BaseException | None, pickle_size: int) -> Blame:
    """`pickle_size` is 0 unless the item's own code may have run. That too can exit, or ask for too much memory."""
    causes = _causes(error, raised_before)
    lacks_memory = any(map(_lacks_memory, causes))
    if is_interruption(error, raised_before) or any(map(_is_receivers, causes)):
        return Blame.RECEIVER
    if _is_short(2 * pickle_size * lacks_memory):
        return Blame.RECEIVER
    if lacks_memory or not isinstance(error, Exception):
        return Blame.UNCLEAR if pickle_size else Blame.RECEIVER
    return Blame.ITEM


_signal.signal = _replace_handler  # which `signal.signal` calls, however it was imported
