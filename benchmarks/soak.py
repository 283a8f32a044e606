"""Workers pass checksummed buffers through every transport while they are killed, stopped, interrupted and forked.

    python benchmarks/soak.py --kills 2000 --server-kills 500 --seed 1 --pool host

The daemon's server is killed among them, and now and then its successor before that has taken over.
It fails on a wrong byte, a lost item, a leaked byte, a hang, or a daemon that grows. The seed fixes each process's
random choices, but not how the processes interleave.
"""

import argparse
import contextlib
import multiprocessing
import os
import queue
import random
import re
import select
import signal
import socket
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

from soak_worker import (
    PATIENCE,
    TICKET_TTL,
    TRANSPORTS,
    Board,
    Failure,
    Tally,
    has_children,
    open_cache,
    open_service,
    prctl,
    witness,
    work,
)

import ipcmem
from ipcmem.protocol import OWN_POOLS, Collect
from ipcmem.settings.sizes import MiB, format_size
from ipcmem.system import linux

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tests.support import is_running, journal_bytes, open_files, server_of, status_of

ALLOWED_GROWTH = 4 * MiB  # of the daemon, whose heap and ledger follow their high-water marks
TARGET_MILLISECONDS = 100
_PR_SET_CHILD_SUBREAPER = 36


class Supervisor:
    def __init__(self, daemon, pool, seed):
        self.daemon, self.client, self.random = daemon, ipcmem.connect(daemon.address), random.Random(seed)
        where = {"kind": pool} if pool in ("host", "pinned") else {"kind": "device", "device": 0}
        self.context = multiprocessing.get_context("fork" if pool == "host" else "spawn")
        slots = range(4 if pool == "host" else 6)  # on a GPU, some are always starting
        self.pool = self.client.register_pool("soak", capacity=512 * MiB, ticket_ttl=TICKET_TTL, **where)
        self.ballast = [self.client.register_pool(f"ballast-{slot}", capacity=8 * MiB, **where) for slot in slots]
        self.pools = [self.pool, *self.ballast, *map(self.client.pool, ("host", *OWN_POOLS))]
        self.boards = [self.context.RawValue(Board) for _ in slots]
        self.wire = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)  # whole messages, and no lock
        self.tally = self.context.RawValue(Tally)
        self.workers, self.births, self.groups, self.witness = {}, {}, [], None
        self.faults, self.delays = Counter(), []

    def total(self, count):
        return sum(getattr(board, count) for board in self.boards)

    def wait(self, pending, complaint):
        """Until `pending()` is empty. Every wait also watches for a worker that has failed."""
        deadline = time.monotonic() + PATIENCE
        while True:
            if self.total("failed") or self.tally.failed:
                time.sleep(0.2)  # for its traceback
                raise Failure("a worker failed")
            if not (left := pending()):
                return
            if time.monotonic() > deadline:
                for worker in self.workers.values():  # each prints where it is
                    os.kill(worker.pid, signal.SIGUSR1)
                    time.sleep(0.1)
                raise Failure(f"{complaint}: {left}")
            for worker in self.workers.values():
                if worker.exitcode:
                    raise Failure(f"a worker ended by itself, with {worker.exitcode}")
            time.sleep(0.0005)

    def start(self, slot):
        board = self.boards[slot]
        board.steps = board.fork_wanted = board.forking = board.rest = board.resting = 0
        arguments = self.daemon.address, slot, self.random.getrandbits(32), board, self.wire, self.tally
        worker = self.context.Process(target=work, args=arguments)
        worker.start()
        self.workers[slot], self.births[slot] = worker, time.monotonic()

    def running(self):
        """A worker that takes too long to start counts too, so that it shows as a hang."""
        overdue = time.monotonic() - PATIENCE
        return [slot for slot in self.workers if self.boards[slot].steps or self.births[slot] < overdue]

    def await_progress(self, but=None):
        """Comes before every kill, or killing a worker that hangs would hide it."""
        steps = {slot: self.boards[slot].steps for slot in self.running() if slot != but}
        self.wait(lambda: [slot for slot in steps if self.boards[slot].steps == steps[slot]], "workers hang")

    def await_deliveries(self):
        before = {transport: self.total(transport) for transport in TRANSPORTS}
        self.wait(lambda: [name for name in before if self.total(name) == before[name]], "transports are jammed")

    def pick(self):
        self.wait(lambda: len(self.running()) < 3, "workers do not start")  # enough for traffic
        return self.random.choice(self.running())

    def disturb(self):
        slot, fault = self.pick(), self.random.choice(["interrupt", "interrupt", "stop", "fork"])
        pid = self.workers[slot].pid
        if fault == "interrupt":
            os.kill(pid, signal.SIGINT)
        elif fault == "fork":
            self.boards[slot].fork_wanted = True
        else:
            os.kill(pid, signal.SIGSTOP)
            self.await_progress(but=slot)
            os.kill(pid, signal.SIGCONT)
        self.faults[fault] += 1

    def kill(self, in_gap):
        slot = self.pick()
        time.sleep(self.random.uniform(0, 0.004))
        worker = self.workers.pop(slot)
        pidfd = linux.pidfd_open(worker.pid)
        worker.kill()
        ended = select.select([pidfd], [], [], PATIENCE)[0]
        fired, inherited = time.monotonic(), self.boards[slot].forking
        os.close(pidfd)
        if not ended:
            raise Failure("a killed worker does not end")
        self.wait(lambda: self.ballast[slot].stats().used, "bytes that a dead worker held are not back")
        if not inherited and not in_gap:  # a newborn child rightly holds the ballast too
            self.delays.append(time.monotonic() - fired)
        self.bury(worker, -signal.SIGKILL)
        self.faults["kill"] += 1
        self.start(slot)

    def kill_server(self):
        time.sleep(1.1 if self.faults["server"] % 40 == 39 else 0)  # or the holder would give up on them
        pid = server_of(self.daemon)
        time.sleep(self.random.uniform(0, 0.004))
        os.kill(pid, signal.SIGKILL)
        self.faults["server"] += 1
        if self.random.random() < 0.1:
            self.wait(lambda: not children_of(self.daemon.pid) - {pid}, "no server follows")
            time.sleep(self.random.uniform(0, 0.6))
            for successor in children_of(self.daemon.pid):
                os.kill(successor, signal.SIGKILL)
                self.faults["successor"] += 1

    def bury(self, worker, expected):
        worker.join()
        if worker.exitcode != expected:
            raise Failure(f"a worker ended with {worker.exitcode}")
        self.groups = [group for group in [*self.groups, worker.pid] if has_children(-group)]
        worker.close()

    def soak(self, kills, server_kills):
        """Goes from an empty daemon to an empty daemon."""
        work_queue, topic = self.client.queue("soak"), self.client.topic("soak")
        for slot in range(len(self.boards)):
            self.start(slot)
        self.tally.rest = False
        self.witness = self.context.Process(target=witness, args=(self.daemon.address, self.tally))
        self.witness.start()
        for number in range(kills):
            for _ in range(self.random.randint(1, 4)):
                self.disturb()
            self.await_progress()
            if number % 20 == 0:
                self.await_deliveries()
                self.pool.trim()
            if in_gap := (number + 1) * server_kills // kills > number * server_kills // kills:
                self.kill_server()
            self.kill(in_gap)
        # A kill also cleans up after an interrupt, so the last workers are disturbed and then looked at alive.
        for _ in range(kills // 4):
            self.disturb()
            self.await_progress()
        self.await_deliveries()
        self.tally.rest = True
        self.wait(self.witness.is_alive, "the witness hangs")
        self.wait(self.tally.missing, "numbered items are lost")
        for board in self.boards:
            board.rest = True
        self.wait(lambda: [slot for slot in self.workers if not self.boards[slot].resting], "workers hang")
        self.drain(work_queue)
        work_queue.delete()
        topic.delete()
        for name in ("numbered", "failed", "live"):
            self.client.queue(name).delete()
        del work_queue, topic
        self.client.store.clear()
        open_cache(self.client).delete()
        open_service(self.client).delete()
        self.wait(self.unexplained, "buffers leaked in living workers")
        self.dismiss()
        with contextlib.suppress(BlockingIOError):
            while self.wire[1].recv(1 << 16, socket.MSG_DONTWAIT):
                pass
        self.client._session.link.call(Collect(0))  # unloaded pickles stay while their pool has room
        self.wait(lambda: {pool.name: used for pool in self.pools if (used := pool.stats().used)}, "bytes leaked")
        self.trim()
        self.pool.empty(MiB)  # a server starts CUDA for its first segment, and is measured with what that takes
        self.trim()

    def trim(self):
        self.wait(lambda: [pool.name for pool in self.pools if pool.trim() or pool.stats().reserved], "still reserved")

    def drain(self, work_queue):
        def undrained():
            try:
                while True:
                    work_queue.get_nowait()
            except (queue.Empty, ipcmem.ShutDown) as error:
                return isinstance(error, queue.Empty)

        # A forked child may still want to put.
        self.wait(lambda: self.children() or self.orphans(), "forked children hang")
        work_queue.shutdown()
        self.wait(undrained, "an item stays claimed")

    def children(self):
        pids = [worker.pid for worker in self.workers.values()]
        return [pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if is_child(pid, pids)]

    def orphans(self):
        self.groups = [group for group in self.groups if has_children(-group)]
        return self.groups

    def unexplained(self):
        """Only a pickle that nobody loaded may keep a buffer now."""
        stats = self.pool.stats()
        return max(stats.buffers - stats.in_transit, 0)

    def dismiss(self):
        for board in self.boards:
            board.rest = False
        self.wait(lambda: [slot for slot, worker in self.workers.items() if worker.is_alive()], "workers do not exit")
        while self.workers:
            self.bury(self.workers.popitem()[1], 0)
        self.wait(self.orphans, "forked children hang")

    def end(self):
        for worker in filter(None, [*self.workers.values(), self.witness]):
            worker.kill()
            worker.join()


def children_of(parent):
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]) == parent:
                found.add(int(pid))
    return found


def is_child(pid, leaders):
    with contextlib.suppress(ProcessLookupError):
        return pid not in leaders and os.getpgid(pid) in leaders and is_running(pid)
    return False


def resident(pid):
    """Leaves out the pages of files, which come and go with the page cache."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(status[name].split()[0]) for name in ("RssAnon", "RssShmem")) * 1024


def footprint(daemon):
    """The bytes, and the descriptors by kind, of the holder and the server together."""
    pids = daemon.pid, *children_of(daemon.pid)  # asking the daemon would open sockets in it
    kinds = Counter(re.sub(r"\d", "", path) for pid in pids for path in open_files(pid))
    return sum(map(resident, pids)) + journal_bytes(daemon), kinds


def supervise(supervisor, kills, server_kills):
    began, daemon, total = time.monotonic(), supervisor.daemon, supervisor.total
    warm_up = max(kills // 10, 1)
    supervisor.soak(warm_up, server_kills * warm_up // kills)
    memory, fds = footprint(daemon)
    supervisor.soak(kills - warm_up, server_kills - server_kills * warm_up // kills)
    supervisor.wait(lambda: dict(footprint(daemon)[1] - fds), "the daemon has gained descriptors")
    final_memory, final_fds = footprint(daemon)
    if status_of(daemon.address).restarts > supervisor.faults["server"] + supervisor.faults["successor"]:
        raise Failure("a server died by itself")

    faults, delays = supervisor.faults, [1000 * delay for delay in supervisor.delays] or [float("nan")]
    late = sum(delay > TARGET_MILLISECONDS for delay in delays)
    print(
        f"faults: {faults['kill']} kills, {faults['stop']} stops, {total('interrupts')} interrupts, "
        f"{total('forks')} forks in {time.monotonic() - began:.0f} s",
        f"servers: {faults['server']} killed, and {faults['successor']} more as they started; meanwhile "
        f"{supervisor.tally.sent} numbered items all arrived, and no call took effect twice",
        f"calls: {supervisor.tally.answered} undisturbed ones answered right, and {supervisor.tally.given_up} given up "
        "after their servers' deaths",
        f"received: {', '.join(f'{total(name)} by {name}' for name in TRANSPORTS)}",
        f"checked: {format_size(total('bytes'))}; {total('expired')} expired pickles and "
        f"{total('incomplete')} incomplete buffers came from dead senders",
        f"memory back after the pidfd: median {statistics.median(delays):.1f} ms, maximum {max(delays):.1f} ms; "
        f"{late} of {len(supervisor.delays)} over {TARGET_MILLISECONDS} ms",
        f"daemon, from kill {warm_up} to the end: {format_size(memory)} to {format_size(final_memory)}, "
        f"{fds.total()} to {final_fds.total()} descriptors",
        sep="\n",
    )
    if final_memory > memory + ALLOWED_GROWTH:
        raise Failure(f"the daemon has grown by more than {format_size(ALLOWED_GROWTH)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=2000)
    parser.add_argument("--server-kills", type=int, default=0, help="at most as many as --kills")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pool", default="host", help="host, pinned or cuda:N")
    options = parser.parse_args()
    if options.kills < 2:
        parser.error("--kills must be at least 2: the first only warms the daemon up")
    if not 0 <= options.server_kills <= options.kills:
        parser.error("--server-kills must be from 0 to --kills")
    if not re.fullmatch(r"host|pinned|cuda:\d+", options.pool):
        parser.error("--pool must be host, pinned or cuda:N")
    if gpu := int(options.pool.partition(":")[2] or 0):  # the kernels run on the first GPU that a process sees
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    with ipcmem.Daemon() as daemon:
        supervisor = Supervisor(daemon, options.pool, options.seed)
        try:
            supervise(supervisor, options.kills, options.server_kills)
        except Failure as failure:
            sys.exit(f"FAILED after {supervisor.faults['kill']} kills: {failure}")
        finally:
            supervisor.end()
    print("passed: no wrong byte, no lost item, no leaked byte, no hang, a flat daemon")


if __name__ == "__main__":
    main()
