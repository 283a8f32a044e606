"""What it costs that the server can be replaced: the gap, the holder, the journal, and each request."""

import contextlib
import os
import signal
import statistics
import sys
import time
import timeit
from pathlib import Path

from harness import Row, in_a_fresh_process, interleave
from memory import pids_of, resident_mebibytes

import ipcmem
from ipcmem import protocol
from ipcmem.settings.sizes import KiB
from ipcmem.system import driver

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tests.support import journal_files

_CLIENTS, _NAMES, _BUFFERS = 100, 10_000, 100_000
_KILLS = 9


def _fork_idle_clients(stack):
    for _ in range(_CLIENTS - 1):
        if not (pid := os.fork()):
            time.sleep(600)
            os._exit(0)
        stack.callback(os.waitpid, pid, 0)
        stack.callback(os.kill, pid, signal.SIGKILL)


def gap_milliseconds(daemon, store):
    """From the kill until a call that needs the server has returned."""
    time.sleep(1)
    _, server = pids_of(daemon)
    started = time.perf_counter()
    os.kill(server, signal.SIGKILL)
    if "0" not in store:
        raise RuntimeError("a name was lost")
    return (time.perf_counter() - started) * 1000


def _largest_journal(daemon, store, laps):
    """The peak, while both files are in use, lasts for only a few puts."""
    sizes, files = [], journal_files(daemon)
    for number in range(laps * _NAMES):
        store[str(number % _NAMES)] = number
        sizes.append(sum(file.stat().st_size for file in files) / KiB)
    return max(sizes)


def _loaded_daemon(results):
    with ipcmem.Daemon() as daemon, contextlib.ExitStack() as stack:
        client, pools = ipcmem.connect(daemon.address), ["host"]
        _fork_idle_clients(stack)
        with contextlib.suppress(ipcmem.CudaUnavailable):
            pools += ["pinned", "cuda:0"] * bool(driver.uuid_of(0))
        held = [client.pool(name).empty(4 * KiB) for name in pools for _ in range(_BUFFERS // len(pools) + 1)]
        young = _largest_journal(daemon, client.store, 4)
        gaps = [gap_milliseconds(daemon, client.store) for _ in range(_KILLS)]
        old = _largest_journal(daemon, client.store, 12)
        if sum(client.pool(name).stats().buffers for name in pools) != len(held):
            raise RuntimeError("a buffer was lost")
        results.put((", ".join(pools), gaps, young, old, resident_mebibytes(daemon.pid)))


def restart(_client):
    pools, gaps, young, old, holder = in_a_fresh_process(_loaded_daemon)
    path = f"{_CLIENTS} clients, {_NAMES:,} names, {_BUFFERS:,} buffers in {pools}"
    for which, gap in ("median", statistics.median(gaps)), ("worst", max(gaps)):
        yield Row(
            f"{path}: from a kill to an answer, {which} of {_KILLS}", gap, "limit", 1000, "ms", gap / 1000, None, 1
        )
    yield Row(f"{path}: the holder, resident", holder, "limit", 15, "MiB", holder / 15, at_most=1)
    yield Row(
        "the journal at its largest, in 120,000 more puts",
        old,
        "in the first 40,000",
        young,
        "KiB",
        old / young,
        None,
        1.1,
    )


def requests(client):
    """Calls that the daemon answers, beside a request that asks it for nothing."""
    store, pool = client.store, client.pool("host")
    store["name"], buffer = 1, pool.empty(1)
    calls = {
        "a ping": lambda: client._session.link.call(protocol.Ping()),
        "look a name up": lambda: "name" in store,
        "replace a stored value": lambda: store.put("name", 1),
        "a pool's stats": pool.stats,
        "an allocation handle": lambda: buffer.allocation_handle().close(),
    }

    def microseconds(call):
        return lambda: statistics.median(timeit.repeat(call, number=1, repeat=300)) * 1e6

    found = interleave(**{path: microseconds(call) for path, call in calls.items()})
    ping = found.pop("a ping")
    for path, took in found.items():
        yield Row(path, took, "a ping", ping, "us", took / ping)
