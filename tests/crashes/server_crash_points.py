"""Kills the server before each of its writes and replies in an operation, and checks what the next one has.

A program, as crash_points.py is. The holder forks each server from a process that has imported it, which is quicker.
"""

import contextlib
import functools
import gc
import itertools
import logging
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import time

import zmq.asyncio

import ipcmem
from ipcmem import protocol
from ipcmem.backing import memfd
from ipcmem.client.transport import dialing, link
from ipcmem.daemon import holder
from ipcmem.server import __main__ as server
from ipcmem.server import responder, restart, run
from ipcmem.server.clients import liveness, members
from ipcmem.server.state import descriptor_store, journal, saved
from ipcmem.server.transport import admission
from ipcmem.settings.address import Address
from ipcmem.system import linux
from tests.client.datasets.sources import Patterns, indices_of
from tests.support import (
    KiB,
    MiB,
    churn,
    descriptors,
    dumps,
    fill,
    holds,
    in_a_child,
    journal_files,
    pattern,
    start_lending,
    succeeds,
    wait_until,
    write_counter,
)
from tests.support.faulty_build import countdown_for

crash = countdown_for("ipcmem.server.")  # counts the ledger's writes too
shared = multiprocessing.RawArray("i", 3)
AT_BIRTH, BIRTHS, COMPACTS = range(3)


def step():
    crash[2] -= crash[0] == os.getpid()
    if crash[0] == os.getpid() and not crash[2]:
        os.kill(os.getpid(), signal.SIGKILL)


def add_point(owner, name):
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: step() or real(*arguments, **options))


def add_crash_points():
    """The count is set by looking up a name like "crash at 5"."""
    handle, write, commit = responder.Responder.handle, os.pwrite, journal.Journal._commit

    async def arm_or_handle(self, member, call):
        if not isinstance(call.request, protocol.LookUp) or not call.request.name.startswith("crash at "):
            return await handle(self, member, call)
        point = int(call.request.name.split()[-1])
        crash[:] = os.getpid() * bool(point), signal.SIGKILL, point + 1  # this reply is the first

    def write_in_two(fd, data, offset):
        """The second piece is the last byte."""
        step()
        return write(fd, data[:-1] or data, offset)

    def commit_and_compact(self):
        self._limit *= not shared[COMPACTS]
        commit(self)

    responder.Responder.handle, os.pwrite, journal.Journal._commit = arm_or_handle, write_in_two, commit_and_compact
    for owner, name in [
        (os, "ftruncate"),
        (os, "chmod"),
        (socket, "send_fds"),
        (memfd, "punch"),
        (descriptor_store.DescriptorStore, "drop"),
        (descriptor_store.DescriptorStore, "report_ready"),
        (admission._Connection, "_consume"),
        (restart, "_tell"),
        (zmq.asyncio.Socket, "send_multipart"),
    ]:
        add_point(owner, name)
    restart._ask_successor, liveness._has_let_go = lambda snapshot: None, lambda *_: False
    holder._MOST_KILLS, run._LOOK_SECONDS, responder._TICK_SECONDS, responder.IDLE_SHARE = 10**9, 0.02, 0.02, 1
    logging.disable(logging.WARNING)
    if os.environ.get("IPCMEM_BUG") == "forgotten replies":
        members.Members.kept_reply = lambda *_: None


def become_server():
    line = int(os.environ[holder.SOCKET_VARIABLE])
    os.closerange(3 + int(os.environ["LISTEN_FDS"]), line)  # as exec would
    os.closerange(line + 1, 4096)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    crash[:] = os.getpid() * bool(shared[AT_BIRTH]), signal.SIGKILL, shared[AT_BIRTH]
    shared[AT_BIRTH], shared[BIRTHS] = 0, shared[BIRTHS] + 1
    server.main()


class Daemon:
    def __init__(self, directory):
        self.address, (ended, self._alive) = f"{directory}/ctl", os.pipe()
        self.pid = os.fork()
        if not self.pid:
            os.close(self._alive)
            sys.argv[1:] = "--address", self.address, "--quiet"
            holder._log = lambda level, text: "signal 9" in text or print(text, file=sys.stderr)
            add_crash_points()
            os._exit(holder.Holder(become_server, ended).run())

    def saved(self):
        return saved.Saved([file.read_bytes() for file in journal_files(self)])


class Case:
    """Only `act` is interrupted, and it must not notice."""

    numbers = itertools.count()
    births = 0  # of servers, when nothing is interrupted
    at_birth = False  # the points are those of the next server

    def __init__(self, daemon, client):
        self.daemon, self.client, self.pool, self.store = daemon, client, client.pool("host"), client.store
        self.call, self.name = client._session.link.call, f"name {next(self.numbers)}"
        self.set_up()

    def item(self, seed):
        return self.pool.copy_from(pattern(seed))

    def await_clients(self, count):
        wait_until(lambda: self.call(protocol.GetStatus()).clients == count)

    def set_up(self):
        pass

    def check(self):
        pass


class PoolsLife(Case):
    def act(self):
        pool = self.client.register_pool(self.name, kind="host", capacity=64 * KiB)
        held = [pool.copy_from(pattern(seed, 32 * KiB)) for seed in (1, 2)]
        assert holds(held.pop(), 2) and holds(held.pop(), 1), "a wrong byte"
        assert self.client.pool(self.name).uuid == pool.uuid
        self.client.remove_pool(pool)

    def check(self):
        assert self.name not in [pool.name for pool in self.client.pools()]


class Cut(Case):
    """A full pool takes a loan's tail for other blocks."""

    def set_up(self):
        self.small = self.client.register_pool(self.name, kind="host", capacity=256 * KiB)
        start_lending(self.small, 64 * KiB)
        self.held = {1: self.small.copy_from(pattern(1, 16 * KiB)), 2: self.small.copy_from(pattern(2, 16 * KiB))}
        self.held[3] = self.small.copy_from(pattern(3, 128 * KiB))

    def act(self):
        self.held[4] = self.small.copy_from(pattern(4, 40 * KiB))

    def check(self):
        filling = fill(lambda seed: self.small.copy_from(pattern(seed + 10, 16 * KiB)))
        assert all(holds(buffer, seed) for seed, buffer in [*self.held.items(), *enumerate(filling, 10)]), (
            "a wrong byte"
        )
        assert self.small.stats().used >= 224 * KiB >= self.small.stats().reserved - 32 * KiB, "room was lost"
        del filling, self.held
        assert self.small.empty(256 * KiB).nbytes
        self.client.remove_pool(self.small)


class Holes(Cut):
    """A full pool gives back the pages between its buffers, to make a segment for a larger one."""

    def set_up(self):
        self.small = self.client.register_pool(self.name, kind="host", capacity=256 * KiB)
        self.held = {seed: self.small.copy_from(pattern(seed, 64 * KiB)) for seed in range(4)}
        del self.held[0], self.held[2]

    def act(self):
        self.held[4] = self.small.copy_from(pattern(4, 128 * KiB))


class Store(Case):
    def set_up(self):
        self.version = self.store.put(self.name, self.item(1))

    def act(self):
        assert self.store.put(self.name, self.item(2)) == self.version + 1, "a put took effect twice"
        bystanders = churn(self.pool, count=8)
        assert holds(self.store.pop(self.name), 2) and bystanders
        assert self.store.setdefault(self.name, "new") == "new"
        assert self.store.put(self.name, 0) == self.version + 3
        del self.store[self.name]


class Compaction(Store):
    def act(self):
        shared[COMPACTS] = True
        assert self.store.put(self.name, self.item(2)) == self.version + 1
        shared[COMPACTS] = False

    def check(self):
        assert holds(self.store.pop(self.name), 2)


class Fenced(Case):
    """The old value stays until the new one's fence has passed."""

    def set_up(self):
        self.store[self.name], self.store["next"] = self.item(1), self.item(2)
        self.reference, self.named = self.client._session.look_up("store", "next")
        del self.store["next"]
        self.counter = self.call(protocol.GrantCounter())

    def act(self):
        write = functools.partial(write_counter, self.client._session)
        named, buffers = self.named, self.pool.stats().buffers
        self.call(protocol.Bind("store", self.name, named.block, named.generation, fences=[write(self.counter, 1, 0)]))
        assert self.pool.stats().buffers == buffers
        write(self.counter, 1, 1)
        assert self.pool.stats().buffers == buffers - 1

    def check(self):
        assert holds(self.store.pop(self.name), 2)


class Channels(Case):
    def act(self):
        jobs = self.client.queue(self.name, maxsize=2)
        jobs.put(self.item(1))
        assert self.client.queue(self.name).qsize() == 1
        jobs.delete()
        with contextlib.suppress(ipcmem.ShutDown):
            jobs.put(1)
            raise AssertionError("the queue is still open")

    def check(self):
        assert self.name not in self.call(protocol.ListNames("queue"))


class Caches(Case):
    def act(self):
        for turn in range(2):
            samples = self.client.cache(source := Patterns(3), MiB, name=self.name)
            assert indices_of(samples) == [0, 1, 2] and len(source.asked) == 3 * (not turn), "a sample was lost"
        samples.delete()
        assert indices_of(samples) == source.asked == [0, 1, 2]

    def check(self):
        assert not self.call(protocol.ListNames("cache"))
        wait_until(lambda: not self.client.pool(protocol.CACHE_POOL).stats().reserved)


class Grants(Case):
    def set_up(self):
        self.link = link.Link(Address(self.daemon.address), time.monotonic() + 60, protocol.Hello())

    def act(self):
        self.granted = self.link.call(protocol.GrantPages(2)), [self.link.call(protocol.GrantCounter())]

    def check(self):
        members = self.daemon.saved().members
        member = members.pop(self.link.welcome.token)
        assert (member.pages, member.counters) == self.granted, "a grant took effect twice"
        assert not {page for other in members.values() for page in other.pages} & set(member.pages)
        self.link.close()


class Fork(Case):
    """The child is admitted, sends its pidfd, maps a segment and ends."""

    def set_up(self):
        self.held = [self.item(1)]

    def act(self):
        def check():
            with self.held[0].allocation_handle() as handle:
                assert os.pread(handle.fd, handle.nbytes, handle.offset) == pattern(1).tobytes(), "a wrong byte"

        child = in_a_child(check)
        self.held.clear()
        assert succeeds(child)
        self.await_clients(1)


class Death(Case):
    """The worker holds a buffer, a claim and a subscription, and has sent a pickle."""

    def set_up(self):
        self.jobs, self.topic = self.client.queue(maxsize=1, max_deliveries=2), self.client.topic()
        self.jobs.put(self.item(1))
        heard, spoken = multiprocessing.Pipe(duplex=False)

        def work():
            self.client.queue(self.name, owned=True).put(self.item(4))
            with self.jobs.claim(), self.topic.subscribe(maxsize=1):
                self.topic.publish(held := self.item(2))
                spoken.send_bytes(dumps(self.item(3)))
                time.sleep(60 * bool(held))

        self.worker, self.ticket = in_a_child(work), heard.recv_bytes()
        self.await_clients(2)

    def act(self):
        os.kill(self.worker, signal.SIGKILL)
        os.waitpid(self.worker, 0)
        self.await_clients(1)

    def check(self):
        churn(self.pool, count=8)
        self.topic.publish(None, timeout=0)
        assert holds(pickle.loads(self.ticket), 3) and holds(self.jobs.get_nowait(), 1) and not self.jobs.dropped


class LastDelivery(Death):
    """Its item becomes a dead letter, and its pickle collected."""

    def set_up(self):
        super().set_up()
        os.kill(self.worker, signal.SIGKILL)
        os.waitpid(self.worker, 0)
        heard, spoken = multiprocessing.Pipe(duplex=False)

        def work():
            with self.jobs.claim():
                spoken.send("claimed")
                time.sleep(60)

        self.worker = in_a_child(work)
        heard.recv()
        self.await_clients(2)

    def act(self):
        super().act()
        self.call(protocol.Collect(0))

    def check(self):
        with contextlib.suppress(queue.Empty):
            self.jobs.get_nowait()
            raise AssertionError("the item came once too often")
        assert holds(self.jobs.dead_letter.get(timeout=60), 1) and self.jobs.dead_letter.empty(), "not exactly once"


class DeadLetters(Case):
    """The first goes straight in, and the second waits for room."""

    def set_up(self):
        self.failed = self.client.queue(maxsize=1)
        self.jobs = self.client.queue(maxsize=2, max_deliveries=1, dead_letter=self.failed)
        self.jobs.put(self.item(1))
        self.jobs.put(self.item(2))

    def act(self):
        for _ in range(2):
            with contextlib.suppress(ZeroDivisionError), self.jobs.claim(0):
                raise ZeroDivisionError
        self.jobs.shutdown()
        assert not list(self.jobs)
        self.failed.shutdown()
        assert [holds(item, seed) for seed, item in enumerate(self.failed, 1)] == [True, True], "not exactly once"


class TakeOver(Death):
    """The next server is interrupted, as it starts and as it buries the worker."""

    births, at_birth = 1, True

    def act(self):
        os.kill(self.server, signal.SIGKILL)
        super().act()


class HastyChild(Case):
    """It has sent its pidfd and closed its socket by the time that a second Welcome comes."""

    def act(self):
        self.link = link.Link(Address(self.daemon.address), time.monotonic() + 60, protocol.Hello(pages=1))
        self.process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        with open(linux.pidfd_open(self.process.pid)) as pidfd:
            socket.send_fds(self.link.connection, [protocol.encode(protocol.Born("hasty"))], [pidfd.fileno()])
        self.link.close()
        self.await_clients(2)

    def check(self):
        self.process.communicate()


class Restart(Case):
    births = 1

    def act(self):
        dialing.ask_for_restart(Address(self.daemon.address), False, time.monotonic() + 60)


class Restarted(Restart):
    at_birth = True


class Rebind(Case):
    def act(self):
        os.unlink(self.daemon.address + ".fd")
        self.client._session.link.sibling(time.monotonic() + 60, protocol.Hello()).close()


CASES = [PoolsLife, Cut, Holes, Store, Compaction, Fenced, Channels, Grants, Fork, Death, LastDelivery, TakeOver]
CASES += [Caches, DeadLetters, HastyChild, Restart, Restarted, Rebind]


def interrupt_at(daemon, client, kind, point):
    """Returns False if the operation has fewer points."""
    case = kind(daemon, client)
    case.server, births = case.call(protocol.GetStatus()).server_pid, shared[BIRTHS] + kind.births
    if kind.at_birth:
        shared[AT_BIRTH] = point
    else:
        case.call(protocol.LookUp("store", f"crash at {point}"))
    case.act()
    case.call(protocol.LookUp("store", "crash at 0"))
    case.check()
    return shared[BIRTHS] > births


def inventory(daemon, client):
    client._session.link.call(protocol.GetStatus())
    pools = [client.pool(name) for name in ("host", *protocol.OWN_POOLS)]  # first, since that may make them
    found = daemon.saved()
    others = descriptors(daemon.pid) - len(found.segments)
    return [pool.stats().buffers for pool in pools], len(found.members), len(found.pools), others


def main(names):
    link.POLL_MILLISECONDS = dialing.POLL_MILLISECONDS = 4
    gc.freeze()
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        daemon = Daemon(directory)
        client = ipcmem.connect(daemon.address, timeout=60)
        client.store["bystander"], held = client.pool("host").copy_from(pattern(50, MiB)), client.pool("host").empty(1)
        empty = inventory(daemon, client)
        for kind in (kind for kind in CASES if kind.__name__ in names):
            for point in itertools.count():  # 0 is none, and warms up
                try:
                    interrupted = interrupt_at(daemon, client, kind, point)
                    wait_until(lambda: inventory(daemon, client) == empty, 20)
                    assert holds(client.store["bystander"], 50) and held.nbytes, "a wrong byte"
                except BaseException:
                    print(f"{kind.__name__} at {point}: {inventory(daemon, client)}, was {empty}", file=sys.stderr)
                    raise
                if point and not interrupted:
                    break
            print(kind.__name__, point - 1, flush=True)
        os.kill(daemon.pid, signal.SIGTERM)
        assert succeeds(daemon.pid)


if __name__ == "__main__":
    main(sys.argv[1:])
