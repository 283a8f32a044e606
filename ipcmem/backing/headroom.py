"""How much memory the daemon can take. Past a limit on the host the kernel kills, so look first."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from ipcmem.errors import PoolExhausted
from ipcmem.settings.sizes import MiB, format_size

# Per cgroup version: the files with the limit and the use, and the statistics of what the kernel can evict.
_V2 = "memory.max", "memory.current", ("active_file", "inactive_file")
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")

_GRANULE = 2 * MiB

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


def on_host(kept_free: float = 0.02) -> int:
    """What leaves that share of each limit."""
    return max(min(left - max(32 * MiB, int(limit * kept_free)) for limit, left in limits()) - _promised, 0)


def on_gpu(uuid: str) -> int:
    """What is free there, in whole granules, or 0 if that cannot be told. CUDA would tell only a context."""
    handle, figures = ctypes.c_void_p(), (ctypes.c_uint64 * 3)()  # total, free, used
    with contextlib.suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if not nvml.nvmlInit_v2() and not nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle)):
            nvml.nvmlDeviceGetMemoryInfo(handle, figures)
    return max(int(figures[1]) // _GRANULE - 1, 0) * _GRANULE


@contextlib.contextmanager
def claim(size: int) -> Iterator[Callable[[int], None]]:
    """Sets `size` bytes aside until they are allocated. It gives a function to call with each part that has been."""
    global _promised

    def spend(part: int) -> None:
        global _promised
        nonlocal size
        with _lock:
            _promised, size = _promised - min(part, size), size - min(part, size)

    with _lock:
        if size > (room := on_host()):
            raise PoolExhausted(f"the machine or the daemon's cgroup has {format_size(room)} to spare")
        _promised += size
    try:
        yield spend
    finally:
        spend(size)
