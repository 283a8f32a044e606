"""A cache's memory is a sparse file, to which each writer gives the pages that it needs."""

import logging
import time

from ipcmem.backing import headroom, memfd, pages
from ipcmem.client.session.segments import File
from ipcmem.settings.sizes import MiB, format_size

log = logging.getLogger("ipcmem")

_LARGEST_STEP = 32 * MiB
_KEPT_FREE = 0.1  # of the machine, and of each cgroup: a job can do without its cache, and not without memory
_PAUSE_SECONDS = 1.0


class Filler:
    """Several may fill the same stretch at once, since that changes no byte."""

    def __init__(self, file: File, label: str) -> None:
        self._file, self._label = file, label
        self._paused_until, self._has_warned = 0.0, False

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s %s", self._label, what)

    def note_too_large(self, nbytes: int, capacity: int) -> None:
        self._warn(f"can never hold a sample of {format_size(nbytes)}: its capacity is {format_size(capacity)}")

    def fill(self, filled: int, needed: int, size: int) -> int:
        """Returns how far the file has pages now."""
        if time.monotonic() < self._paused_until:
            return filled
        start, wish = filled - filled % pages.HUGE_PAGE, max(needed, filled + min(filled // 32, _LARGEST_STEP))
        end = min(wish + -wish % pages.HUGE_PAGE, pages.whole_pages(size))
        try:
            if end - filled > headroom.on_host(_KEPT_FREE):
                raise MemoryError("the machine or this process's cgroup is nearly full")
            if not self._file.is_open():
                raise OSError("this process has closed its descriptor")
            pages.fill(self._file.fd, end - start, offset=start)
        except (OSError, MemoryError) as error:
            self._warn(f"stays at {format_size(filled)} for now: {error}")
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            return filled
        return end

    def give_back(self, start: int, end: int) -> None:
        if self._file.is_open():
            memfd.punch(self._file.fd, pages.whole_pages(start), pages.whole_pages(end))
