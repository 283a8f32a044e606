"""Whose fault an error is that comes between taking an item and handing it over."""

import enum
import errno
import mmap
import signal
import traceback
from collections.abc import Callable
from typing import Any

from ipcmem.errors import Unreachable
from ipcmem.settings.sizes import MiB
from ipcmem.system.descriptors import require_spare

_SPARE_DESCRIPTORS = 3
_SPARE_BYTES = 16 * MiB


class Blame(enum.Enum):
    RECEIVER = enum.auto()  # its trouble will pass
    UNCLEAR = enum.auto()
    ITEM = enum.auto()


def _causes(error: BaseException | None, raised_before: BaseException | None) -> list[BaseException]:
    """Libraries wrap errors. What the caller was handling already is no cause."""
    causes: list[BaseException] = []
    while error is not None and error is not raised_before and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _code_of(handler: Any) -> object:
    handler = getattr(handler, "func", handler)  # of a partial
    return getattr(handler if hasattr(handler, "__code__") else type(handler).__call__, "__code__", None)


def _is_receivers(error: BaseException) -> bool:
    handlers = [_code_of(signal.getsignal(number)) for number in range(1, signal.NSIG)]
    return (
        isinstance(error, Unreachable)
        or (isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE))
        or (_lacks_memory(error) and hasattr(error, "while_mapping"))
        or any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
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


def blame_for(error: BaseException, raised_before: BaseException | None) -> Blame:
    """Where only ipcmem's code has run."""
    is_receivers = any(_is_receivers(cause) or _lacks_memory(cause) for cause in _causes(error, raised_before))
    return Blame.RECEIVER if is_receivers or not isinstance(error, Exception) or _is_short(0) else Blame.ITEM


def blame_for_load(
    error: BaseException, raised_before: BaseException | None, size: int, load_again: Callable[[], object]
) -> Blame:
    """Where the item's own code has run, from a pickle of that size. That too can exit, or ask for too much memory.

    An error that does not come again when the item is loaded once more was not the item's.
    """
    causes = _causes(error, raised_before)
    lacks_memory = any(map(_lacks_memory, causes))
    if isinstance(error, KeyboardInterrupt) or any(map(_is_receivers, causes)) or _is_short(2 * size * lacks_memory):
        return Blame.RECEIVER
    try:
        load_again()
    except BaseException as again:
        if isinstance(again, KeyboardInterrupt):
            raise
        return Blame.ITEM if isinstance(error, Exception) and not lacks_memory else Blame.UNCLEAR
    return Blame.RECEIVER
