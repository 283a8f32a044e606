"""How much host memory the daemon can take. Past a limit the kernel kills instead of refusing, so look first."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from ipcmem.errors import PoolExhausted
from ipcmem.sizes import MiB, format_size

# Per cgroup version: the files with the limit and the use, and the statistics of what the kernel can evict.
_V2 = "memory.max", "memory.current", ("active_file", "inactive_file")
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")

_lock = threading.Lock()
_promised = 0  # to segments that are still being filled


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def limits(root: Path = Path("/")) -> Iterator[tuple[int, int]]:
    """The size of, and the room left in, the machine and each cgroup around this process."""
    machine = _table(root / "proc/meminfo")
    yield machine["MemTotal"] * 1024, machine["MemAvailable"] * 1024
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, evictable = _V1 if controllers else _V2
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                limit = int((mount / level / limit_file).read_text())
                statistics = _table(mount / level / "memory.stat")
                used = int((mount / level / use_file).read_text())
                yield limit, limit - used + sum(statistics.get(key, 0) for key in evictable)


def total() -> int:
    return min(size for size, _ in limits())


@contextlib.contextmanager
def claim(size: int) -> Iterator[None]:
    """Sets `size` bytes aside for as long as it takes to allocate them."""
    global _promised
    with _lock:
        room = min(left - max(32 * MiB, limit // 50) for limit, left in limits()) - _promised
        if size > room:
            raise PoolExhausted(f"the machine or the daemon's cgroup has {format_size(max(room, 0))} to spare")
        _promised += size
    try:
        yield
    finally:
        with _lock:
            _promised -= size
