"""One worker of the soak: it sends and receives checksummed buffers at random."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import queue
import random
import signal
import socket
import sys
import time
import traceback
import zlib
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np

import ipcmem
from ipcmem.settings.sizes import MiB

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tests.gpu import kernels
from tests.support import is_running

PATIENCE = 30  # seconds without progress that count as a hang
BRIEFLY = 0.002  # how long a worker blocks in a queue or a topic
TICKET_TTL = 1.0
LARGEST = 2 * MiB
MOST_NUMBERED = 1 << 22
KEPT = 6  # buffers that a worker holds on to
TRANSPORTS = ("get", "claim", "topic", "store", "pickle", "cache", "pack", "call", "serve")
COUNTS = (*TRANSPORTS, "bytes", "expired", "incomplete", "interrupts", "forks")

_PR_SET_PDEATHSIG = 1
prctl = ctypes.CDLL(None).prctl


class Board(ctypes.Structure):
    """What the supervisor and one worker share. It has no lock, which a kill would leave taken."""

    _fields_ = [
        (name, ctypes.c_int64) for name in ("steps", "failed", "fork_wanted", "forking", "rest", "resting", *COUNTS)
    ]


class Tally(ctypes.Structure):
    """The witness numbers items, and whoever claims one ticks it off."""

    _fields_ = [
        *((name, ctypes.c_int64) for name in ("failed", "rest", "sent", "answered", "given_up")),
        ("arrived", ctypes.c_bool * MOST_NUMBERED),
    ]

    def missing(self):
        return np.flatnonzero(~np.ctypeslib.as_array(self.arrived)[: self.sent])[:10].tolist()


class Failure(Exception):
    pass


class Rejected(Exception):
    """Raised inside a claim, so that its item is delivered again."""


class Samples:
    """Each has a size and bytes of its own. Together they are twice the capacity of their cache."""

    def __len__(self):
        return 5000

    def __getitem__(self, index):
        return np.arange(index, index + 1 + index**2 % 2003, dtype=np.uint32), index


def open_cache(client):
    return client.cache(Samples(), "10MiB", name="soak")


def open_service(client):
    return client.service("soak", maxsize=32, max_deliveries=2)


class Worker:
    def __init__(self, address, slot, seed, board, wire, tally):
        self.random, self.board, self.wire, self.tally = random.Random(seed), board, wire, tally
        self.client = client = ipcmem.connect(address)
        self.pool, self.store, self.cache = client.pool("soak"), client.store, open_cache(client)
        self.queue, self.topic = client.queue("soak"), client.topic("soak")
        self.numbered, self.replies = numbered_queues(client), client.queue(maxsize=2, owned=True)
        self.live = client.queue("live", maxsize=2, overflow="drop_oldest")
        self.service = open_service(client)
        self.stream = None if self.pool.kind == "host" else kernels.side_stream()
        self.noise = np.random.default_rng(seed).integers(0, 256, 2 * LARGEST, dtype=np.uint8)
        self.ballast = client.pool(f"ballast-{slot}").empty(MiB)  # never sent, so that its return can be timed
        self.interruptible = False
        self.subscription = None
        self.resubscribe()
        self.kept = [self.make()]
        self.check(*pickle.loads(ForkingPickler.dumps(self.kept[0])))  # the lazy imports, before Ctrl-C can hit them

    def run(self):
        signal.signal(signal.SIGINT, self.interrupt)
        sys.unraisablehook = lambda lost: lost.exc_type is KeyboardInterrupt or sys.__unraisablehook__(lost)
        actions = {
            self.put: 8,
            self.publish: 2,
            self.put_in_store: 1,
            self.send_pickle: 3,
            self.get: 4,
            self.claim: 4,
            self.claim_numbered: 1,
            self.get_batch: 1,
            self.use_live_queue: 1,
            self.ask_for_replies: 0.5,
            self.use_a_loop: 1,
            self.read_stats: 0.2,
            self.read_topic: 6,
            self.read_store: 2,
            self.load_pickle: 4,
            self.resubscribe: 0.3,
            self.delete_from_store: 0.2,
            self.read_cache: 3,
            self.reopen_cache: 0.5,
            self.repack: 1,
            self.call: 2,
            self.submit: 1,
            self.serve: 3,
        }
        while not self.board.rest:
            (action,) = self.random.choices(list(actions), list(actions.values()))
            with contextlib.suppress(KeyboardInterrupt, queue.Empty, queue.Full, Rejected):
                try:
                    self.interruptible = True
                    self.fork() if self.board.fork_wanted else action()
                finally:
                    self.interruptible = False
            self.board.steps += 1
        while self.kept:
            self.check(*self.kept.pop())
        self.subscription.close()
        self.replies.delete()

    def interrupt(self, _number, frame):
        """Not inside logging, whose hooks also run at a fork, nor threading: neither keeps its locks right."""
        if self.interruptible and frame.f_globals.get("__name__") not in ("logging", "threading"):
            self.interruptible = False
            self.board.interrupts += 1
            raise KeyboardInterrupt

    def make(self):
        size, start = int(LARGEST ** self.random.random()), self.random.randrange(LARGEST)
        data = self.noise[start : start + size]
        buffer = self.pool.copy_from(data, timeout=PATIENCE)
        if self.stream is not None:
            # The source is dropped, and the target sent, while the kernel has yet to touch either.
            source, buffer = buffer, self.pool.empty(size, timeout=PATIENCE)
            kernels.copy_late(buffer, source, self.random.uniform(0.002, 0.02), self.stream)
        skipped = self.random.choice([0, size // 2])
        return buffer[skipped:] if skipped else buffer, zlib.crc32(data[skipped:])

    def check(self, buffer, checksum):
        if zlib.crc32(buffer.copy_to_host()) != checksum:
            self.interruptible = False
            raise Failure(f"wrong bytes in {buffer!r}")
        self.board.bytes += buffer.nbytes

    def keep(self, buffer, checksum):
        """A buffer is checked again when it is let go: by then a premature free has had time to show."""
        self.kept.append((buffer, checksum))
        while len(self.kept) > KEPT:
            self.check(*self.kept.pop(self.random.randrange(KEPT)))

    def outgoing(self):
        buffer, checksum = self.random.choice(self.kept) if self.random.random() < 0.3 else self.make()
        return buffer, checksum, os.getpid(), time.monotonic()

    def receive(self, transport, item):
        buffer, checksum, sender, sent = item
        try:
            self.check(buffer, checksum)
        except ipcmem.IncompleteBuffer:
            if self.stream is None or is_running(sender):
                raise
            self.board.incomplete += 1
        except ipcmem.StaleBuffer:
            if transport != "pickle" or is_running(sender) or time.monotonic() - sent < TICKET_TTL:
                raise
            self.board.expired += 1
        else:
            setattr(self.board, transport, getattr(self.board, transport) + 1)
            self.keep(buffer, checksum)

    def put(self):
        self.queue.put(self.outgoing(), timeout=BRIEFLY)

    def get(self):
        self.receive("get", self.queue.get(timeout=BRIEFLY))

    def claim(self):
        with self.queue.claim(BRIEFLY) as item:
            self.receive("claim", item)
            if self.random.random() < 0.05:
                raise Rejected

    def claim_numbered(self):
        source = self.random.choice(ipcmem.wait(self.numbered, BRIEFLY) or self.numbered)
        with source.claim_batch(4, 0, writable=False) as items:
            self.tick_off(items)

    def tick_off(self, items):
        """Some fail, and some of those go to the dead-letter queue."""
        if self.random.random() < 0.2:
            raise Rejected
        for number, *contents in items:
            self.check(*contents)
            self.tally.arrived[number] = True

    def get_batch(self):
        for item in self.queue.get_batch(3, BRIEFLY, linger=BRIEFLY / 4):
            self.receive("get", item)

    def use_live_queue(self):
        self.live.put(self.outgoing())
        if self.random.random() < 0.5:
            self.receive("get", self.live.get_nowait())

    def ask_for_replies(self):
        """Whoever reads the store's reply queue fills it, and it must end with us."""
        with contextlib.suppress(ipcmem.ShutDown):
            if replies := self.store.get("replies"):
                replies.put(self.outgoing(), timeout=BRIEFLY)
        self.store["replies"] = self.replies
        self.receive("get", self.replies.get_nowait())

    def use_a_loop(self):
        async def relay():
            await self.queue.aput(self.outgoing(), BRIEFLY)
            await ipcmem.await_any([self.queue, self.subscription], BRIEFLY)
            async with self.queue.aclaim_batch(2, BRIEFLY) as items:
                for item in items:
                    self.receive("claim", item)
            await self.topic.apublish(self.outgoing(), BRIEFLY)

        async def take():
            self.receive("get", await self.queue.aget(BRIEFLY))
            for item in await self.queue.aget_batch(2, BRIEFLY, linger=BRIEFLY / 4):
                self.receive("get", item)

        async def claim_numbered():
            async with self.random.choice(self.numbered).aclaim(BRIEFLY) as item:
                self.tick_off([item])

        async def read_store():
            with contextlib.suppress(TimeoutError):
                self.receive("store", await self.store.await_value(self.random.choice("abcd"), BRIEFLY))
                async for _, item in self.store.awatch(self.random.choice("abcd"), timeout=BRIEFLY):
                    return self.receive("store", item)

        async def call():
            with self.calling() as (item, check):
                check(await self.service.acall(item, 5 * BRIEFLY))

        self.interruptible = False  # asyncio itself does not survive a KeyboardInterrupt at every instruction
        asyncio.run(self.random.choice([relay, take, claim_numbered, read_store, call])())

    def read_stats(self):
        if (stats := self.queue.stats()).items > self.queue.maxsize:
            raise Failure(f"more items than the queue has room for: {stats}")

    def publish(self):
        self.topic.publish(self.outgoing(), timeout=BRIEFLY)

    def read_topic(self):
        self.receive("topic", self.subscription.get_nowait())

    def resubscribe(self):
        self.subscription = self.topic.subscribe(maxsize=4, overflow=self.random.choice(["block", "drop_oldest"]))

    def put_in_store(self):
        self.store.put(self.random.choice("abcd"), self.outgoing(), timeout=PATIENCE)

    def read_store(self):
        if item := self.store.get(self.random.choice("abcd")):
            self.receive("store", item)

    def delete_from_store(self):
        with contextlib.suppress(KeyError):
            del self.store[self.random.choice("abcd")]

    def send_pickle(self):
        data = bytes(ForkingPickler.dumps(self.outgoing()))
        with contextlib.suppress(BlockingIOError):
            if self.random.random() > 0.02:  # the rest are lost
                self.wire[0].send(data, socket.MSG_DONTWAIT)

    def load_pickle(self):
        with contextlib.suppress(BlockingIOError):
            self.receive("pickle", pickle.loads(self.wire[1].recv(1 << 16, socket.MSG_DONTWAIT)))

    def check_samples(self, transport, samples, indices):
        for index in indices:
            (array, label), (wanted, _) = samples[index], Samples()[index]
            if label != index or not np.array_equal(array, wanted):
                self.interruptible = False
                raise Failure(f"a wrong sample at {index} in {samples!r}")
            setattr(self.board, transport, getattr(self.board, transport) + 1)

    def read_cache(self):
        self.check_samples("cache", self.cache, self.random.choices(range(len(self.cache)), k=40))

    def reopen_cache(self):
        if self.random.random() < 0.05:
            self.cache.delete()
        self.cache = open_cache(self.client)

    def repack(self):
        if rows := self.store.get("rows"):
            self.check_samples("pack", rows, range(len(rows)))
        self.store["rows"] = self.client.pack(self.cache[: self.random.randint(1, 30)], timeout=PATIENCE)

    @contextlib.contextmanager
    def calling(self):
        """Gives a request, and what checks its reply. Some requests are refused."""
        item = self.outgoing()

        def check(reply):
            if reply[0] != item[1:]:
                raise Failure("a call got another's reply")
            self.receive("call", reply[1])

        with contextlib.suppress(TimeoutError, Rejected, ipcmem.WorkerDied, ipcmem.ShutDown):
            yield item, check

    def call(self):
        with self.calling() as (item, check):
            check(self.service.call(item, 5 * BRIEFLY))

    def submit(self):
        """Only while there is room, or every worker could be waiting for it."""
        with self.calling() as (item, check):
            if self.service.stats().items < 20:
                future = self.service.submit(item)
                try:
                    check(future.result(5 * BRIEFLY))
                finally:
                    future.cancel()

    def answer(self, request):
        if isinstance(request, np.ndarray):  # the witness's, which a retry must get as it was sent
            request += 1
            return request
        if request[1] % 20 == 0:
            raise Rejected
        self.receive("serve", request)
        return request[1:], self.outgoing()

    def serve(self):
        """A few rounds, which Ctrl-C ends. The witness sees to it that there are requests."""
        batch, rounds = self.random.choice([None, 3]), iter(range(self.random.randint(1, 8)))

        def function(request):
            if next(rounds, None) is None:
                raise KeyboardInterrupt
            try:
                return list(map(self.answer, request)) if batch else self.answer(request)
            except Failure:
                with reporting(self.board):  # its caller may be dead
                    raise

        self.service.serve(function, batch=batch, linger=BRIEFLY / 4 if batch else 0)

    def fork(self):
        self.board.fork_wanted = False
        if has_children(-1):
            return
        self.board.forking = True
        if os.fork() == 0:
            with reporting(self.board):
                self.be_the_child()
            os._exit(0)
        self.board.forks += 1
        del self.kept[1:]  # the child's references must be its own

    def be_the_child(self):
        signal.alarm(PATIENCE)
        self.ballast = None
        self.board.forking = False
        time.sleep(self.random.uniform(0, 0.03))  # often outlives its parent
        # CUDA does not survive a fork, and an interrupt in the fork's own hooks leaves the child without buffers.
        if self.stream is None and self.interruptible:
            for item in self.kept:
                self.check(*item)
            self.read_cache()
            self.call()
            with contextlib.suppress(queue.Full):
                self.put()


@contextlib.contextmanager
def reporting(board):
    """Says so on the board first: a kill may come before the exit status does."""
    try:
        yield
    except BaseException:
        board.failed = True
        traceback.print_exc()
        os._exit(1)


def has_children(which):
    """Reaps those that have ended. `which` is as for waitpid."""
    try:
        while (ended := os.waitpid(which, os.WNOHANG))[0]:
            if code := os.waitstatus_to_exitcode(ended[1]):
                raise Failure(f"a worker's forked child {'hung' if code == -signal.SIGALRM else f'ended with {code}'}")
    except ChildProcessError:
        return False
    return True


def numbered_queues(client):
    failed = client.queue("failed", maxsize=2, max_deliveries=10**9)
    return [client.queue("numbered", maxsize=64, max_deliveries=2, dead_letter=failed), failed]


def check_calls(calls, tally, seconds):
    for future in concurrent.futures.wait(calls, seconds).done:
        array = calls.pop(future)
        if isinstance(future.exception(), ipcmem.WorkerDied):
            tally.given_up += 1
        elif np.array_equal(future.result(), array + 1):
            tally.answered += 1
        else:
            raise Failure("a wrong reply")


def witness(address, tally):
    """Nothing disturbs it, so it can tell what must have happened: nothing is lost, and nothing counts twice."""
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with reporting(tally):
        client = ipcmem.connect(address, timeout=PATIENCE)
        pool, numbered, version = client.pool("host"), numbered_queues(client)[0], client.store.put("counted", None)
        service, calls = open_service(client), {}
        while not tally.rest and tally.sent < MOST_NUMBERED:
            data = np.full(1 + tally.sent % 5000, tally.sent, np.uint32)
            with contextlib.suppress(queue.Full):
                numbered.put((tally.sent, pool.copy_from(data, timeout=PATIENCE), zlib.crc32(data)), timeout=BRIEFLY)
                tally.sent += 1
            if client.store.put("counted", tally.sent, timeout=PATIENCE) != (version := version + 1):
                raise Failure("a put took effect twice, or an earlier one was lost")
            client.store["passing"] = None
            del client.store["passing"]  # a second time would raise
            check_calls(calls, tally, 0)
            while len(calls) < 8:
                array = np.full(random.choice([1, 5000, 5000, 5000, MiB]), tally.sent, np.uint32)
                calls[service.submit(array)] = array
        check_calls(calls, tally, PATIENCE)
        if calls:
            raise Failure("a call has no outcome")
        service.shutdown()


def work(address, slot, seed, board, wire, tally):
    os.setpgid(0, 0)  # so that the supervisor can wait for our orphans
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.register(signal.SIGUSR1)
    with reporting(board):
        Worker(address, slot, seed, board, wire, tally).run()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # its handler referred to the worker
        gc.collect()
        board.resting = True
        while board.rest:
            time.sleep(0.005)
