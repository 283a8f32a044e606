"""What it costs that the server can be replaced: the gap, the holder, the journal, and each request."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import Row, in_a_fresh_process, interleave
from memory import pids_of, resident_mebibytes

import ipcmem
from ipcmem import driver
from ipcmem.sizes import KiB

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import journal_bytes

_CLIENTS, _NAMES, _BUFFERS = 100, 10_000, 100_000
_KILLS = 9


def _fork_idle_clients(stack):
    for _ in range(_CLIENTS - 1):
        if not (pid := os.fork()):
            time.sleep(600)
            os._exit(0)
        stack.callback(os.waitpid, pid, 0)
        stack.callback(os.kill, pid, signal.SIGKILL)


def _gap_milliseconds(daemon, store):
    """From the kill until a call that needs the server has returned."""
    time.sleep(1)
    _, server = pids_of(daemon)
    started = time.perf_counter()
    os.kill(server, signal.SIGKILL)
    if "0" not in store:
        raise RuntimeError("a name was lost")
    return (time.perf_counter() - started) * 1000


def _largest_journal(daemon, store, laps):
    sizes = []
    for number in range(laps * _NAMES):
        store[str(number % _NAMES)] = number
        if number % 50 == 0:
            sizes.append(journal_bytes(daemon) / KiB)
    return max(sizes)


def _loaded_daemon(results):
    with ipcmem.Daemon() as daemon, contextlib.ExitStack() as stack:
        client, pools = ipcmem.connect(daemon.address), ["host"]
        _fork_idle_clients(stack)
        with contextlib.suppress(ipcmem.CudaUnavailable):
            pools += ["pinned", "cuda:0"] * bool(driver.uuid_of(0))
        held = [client.pool(name).empty(4 * KiB) for name in pools for _ in range(_BUFFERS // len(pools) + 1)]
        young = _largest_journal(daemon, client.store, 4)
        gaps = [_gap_milliseconds(daemon, client.store) for _ in range(_KILLS)]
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


# Each side is a process with a daemon of its own release. It times the statements that it is sent.
_SIDE = """
import statistics, sys, timeit, ipcmem
with ipcmem.Daemon() as daemon:
    client = ipcmem.connect(daemon.address)
    store, pool = client.store, client.pool("host")
    store["name"], buffer = 1, pool.empty(1)
    for statement in sys.stdin:
        print(statistics.median(timeit.repeat(statement, number=1, repeat=300, globals=globals())) * 1e6, flush=True)
"""
_REQUESTS = {
    "look a name up": '"name" in store',
    "replace a stored value": 'store["name"] = 1',
    "store and delete a value": 'store["other"] = 1; del store["other"]',
    "a pool's stats": "pool.stats()",
    "an allocation handle": "buffer.allocation_handle().close()",
}


def requests(_client):
    """Beside the release that is built in the directory $IPCMEM_BASELINE."""
    places = {"ours": Path(ipcmem.__file__).parent.parent, "theirs": os.environ["IPCMEM_BASELINE"]}
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        sides = {
            name: stack.enter_context(subprocess.Popen([sys.executable, "-c", _SIDE], cwd=place, **pipes))
            for name, place in places.items()
        }

        def timer(side, statement):
            def microseconds():
                print(statement, file=side.stdin, flush=True)
                return float(side.stdout.readline())

            return microseconds

        for path, statement in _REQUESTS.items():
            found = interleave(15, **{name: timer(side, statement) for name, side in sides.items()})
            yield Row(
                path, found["ours"], "baseline", found["theirs"], "us", found["ours"] / found["theirs"], None, 1.2
            )
