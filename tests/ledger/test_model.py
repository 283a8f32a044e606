"""Random programs against a real daemon, and beside them a model: a buffer lives while something refers to it."""

import contextlib
import itertools
import pickle
import queue
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import ipcmem
from ipcmem.client.objects.parcel import INLINE_BYTES
from ipcmem.protocol import MESSAGE_POOL
from tests.support import PATIENCE, Children, KiB, MiB, dumps, pattern, receive, wait_until

QUEUE_SIZE, DELIVERIES, SUBSCRIPTION_SIZE = 3, 2, 2
sizes = st.sampled_from([1, 512, 513, 4 * KiB, 70 * KiB])  # few, so that blocks are soon used again
picks = st.integers(0, 11)
names = st.sampled_from("ab")


@dataclass(eq=False)
class Window:
    """The model of a buffer. Windows on one block are views of one private array."""

    block: int
    data: np.ndarray
    readonly: bool = False

    def as_readonly(self):
        return Window(self.block, self.data, True)


@dataclass(eq=False)
class Ticket:
    pickled: bytes
    window: Window
    loaded: bool = False


@dataclass(eq=False)
class Item:
    window: Window
    claimed: bool = False  # by the worker
    failures: int = 0


@dataclass(eq=False)
class Subscriber:
    subscription: object
    blocks: bool
    waiting: list = field(default_factory=list)


def choose(things, pick):
    return things[-1 - pick % len(things)]


def serve(pipe, machine):
    """The forked worker: it keeps what it inherited and all that it takes, until it is killed."""
    buffers, claims = [buffer for buffer, _ in machine.held], contextlib.ExitStack()
    sign_of_life = machine.host.empty(1)
    takers = {
        "get": machine.queue.get_nowait,
        "claim": lambda: claims.enter_context(machine.queue.claim(0)),
        "load": pickle.loads,
        "read": machine.client.store.get,
    }
    while sign_of_life:
        pipe.send([bytes(buffer.copy_to_host()) for buffer in buffers])
        how, *arguments = pipe.recv()
        if how != "show":
            buffers.append(takers[how](*arguments))


class Program(RuleBasedStateMachine):
    def __init__(self, client):
        super().__init__()
        self.client, self.host, self.children = client, client.pool("host"), Children()
        self.pool = client.register_pool("model", kind="host", capacity=64 * MiB)
        self.queue, self.topic = client.queue(maxsize=QUEUE_SIZE, max_deliveries=DELIVERIES), client.topic()
        self.blocks = itertools.count()
        self.held = []  # (buffer, window)
        self.tickets, self.items, self.letters, self.subscribers, self.stored = [], [], [], [], {}
        self.pipe, self.taken = None, []  # the worker, and its windows

    def living(self):
        windows = [
            *(window for _, window in self.held),
            *(ticket.window for ticket in self.tickets if not ticket.loaded),
            *(item.window for item in self.items + self.letters),
            *(window for subscriber in self.subscribers for window in subscriber.waiting),
            *self.stored.values(),
            *self.taken,
        ]
        return {window.block for window in windows}

    def new_window(self, size):
        block = next(self.blocks)
        return Window(block, pattern(block, size))

    def hold(self, buffer, window):
        """Only the latest few, so that the other kinds of reference are often the last."""
        assert buffer.readonly == window.readonly and np.array_equal(buffer.numpy(), window.data)
        self.held = [*self.held[-2:], (buffer, window)]

    def outgoing(self, pick):
        """An odd pick gives the buffer away."""
        if not self.held:
            self.allocate(512)
        chosen = choose(range(len(self.held)), pick // 2)
        return self.held.pop(chosen) if pick % 2 else self.held[chosen]

    # Buffers

    @initialize(size=sizes)
    def begin(self, size):
        self.allocate(size)

    @rule(size=sizes)
    def allocate(self, size):
        buffer, window = self.pool.empty(size), self.new_window(size)
        buffer.numpy()[:] = window.data
        self.hold(buffer, window)

    @rule(pick=picks, value=st.integers(0, 255))
    def write(self, pick, value):
        buffer, window = self.outgoing(pick)
        with pytest.raises(ValueError, match="read-only") if window.readonly else contextlib.nullcontext():
            buffer.numpy()[:] = value
            window.data[:] = value

    @precondition(lambda self: self.held)
    @rule(pick=picks)
    def drop(self, pick):
        del self.held[pick % len(self.held)]

    @rule(pick=picks, start=st.integers(0, 600), step=st.sampled_from([1, 3, -1]))
    def slice(self, pick, start, step):
        buffer, window = self.outgoing(pick)
        index = slice(start % len(buffer), None, step)
        self.hold(buffer[index], Window(window.block, window.data[index], window.readonly))

    @rule()
    def trim(self):
        self.pool.trim()
        assert bool(self.pool.stats().reserved) == bool(self.living())

    # Pickles

    @rule(pick=picks)
    def dump(self, pick):
        buffer, window = self.outgoing(pick)
        self.tickets.append(Ticket(dumps(buffer), window))

    @precondition(lambda self: self.tickets)
    @rule(pick=picks)
    def load(self, pick):
        ticket = choose(self.tickets, pick)
        self.pool.stats()  # sweeps: a count that a death left too high keeps a buffer loadable until then
        buffer = pickle.loads(ticket.pickled)
        if ticket.window.block in self.living():
            ticket.loaded = True
            self.hold(buffer, ticket.window)
        else:
            with pytest.raises(ipcmem.StaleBuffer):
                buffer.numpy()

    @rule(pick=picks)
    def share(self, pick):
        (buffer, window), private = self.outgoing(pick), self.new_window(INLINE_BYTES + 1)
        pickled = pickle.dumps(self.client.share({"view": buffer.numpy(), "copy": private.data}, pool=self.pool))
        del buffer
        arrived = pickle.loads(pickled)
        self.hold(ipcmem.buffer_of(arrived["view"]), window)
        self.hold(ipcmem.buffer_of(arrived["copy"]), private)

    # The store

    @rule(name=names, pick=picks)
    def store(self, name, pick):
        self.client.store[name], self.stored[name] = self.outgoing(pick)

    @rule(name=names, writable=st.booleans())
    def fetch(self, name, writable):
        buffer = self.client.store.get(name, writable=writable)
        if window := self.stored.get(name):
            self.hold(buffer, window if writable else window.as_readonly())
        else:
            assert buffer is None

    @rule(name=names)
    def delete(self, name):
        with contextlib.nullcontext() if self.stored.pop(name, None) else pytest.raises(KeyError):
            del self.client.store[name]

    # The queue

    def waiting(self):
        return [item for item in self.items if not item.claimed]

    def fail(self, item):
        item.claimed, item.failures = False, item.failures + 1
        if item.failures == DELIVERIES:
            self.items.remove(item)
            self.letters.append(item)

    @precondition(lambda self: self.letters)
    @rule()
    def get_a_dead_letter(self):
        self.hold(self.queue.dead_letter.get(timeout=PATIENCE), self.letters.pop(0).window)

    @rule(pick=picks)
    def put(self, pick):
        buffer, window = self.outgoing(pick)
        with pytest.raises(queue.Full) if len(self.items) == QUEUE_SIZE else contextlib.nullcontext():
            self.queue.put_nowait(buffer)
            self.items.append(Item(window))

    @rule()
    def get(self):
        with contextlib.nullcontext() if self.waiting() else pytest.raises(queue.Empty):
            buffer, item = self.queue.get_nowait(), self.waiting()[0]
            self.items.remove(item)
            self.hold(buffer, item.window)

    @precondition(waiting)
    @rule(error=st.sampled_from([None, ZeroDivisionError, KeyboardInterrupt]))
    def claim(self, error):
        item = self.waiting()[0]
        with contextlib.suppress(ZeroDivisionError, KeyboardInterrupt), self.queue.claim(0) as buffer:
            self.hold(buffer, item.window)
            if error:
                raise error
        if error is None:
            ipcmem.synchronize()  # once other tests have used the GPU here, the claim ends only with a fence
            self.items.remove(item)
        elif error is ZeroDivisionError:
            self.fail(item)

    # The topic

    @precondition(lambda self: len(self.subscribers) < 3)
    @rule(overflow=st.sampled_from(["drop_oldest", "block"]))
    def subscribe(self, overflow):
        subscription = self.topic.subscribe(maxsize=SUBSCRIPTION_SIZE, overflow=overflow)
        self.subscribers.append(Subscriber(subscription, overflow == "block"))

    @rule(pick=picks, times=st.integers(1, 2))
    def publish(self, pick, times):
        for _ in range(times):
            buffer, window = self.outgoing(pick)
            full = any(each.blocks and len(each.waiting) == SUBSCRIPTION_SIZE for each in self.subscribers)
            with pytest.raises(queue.Full) if full else contextlib.nullcontext():
                self.topic.publish(buffer, timeout=0)
                for subscriber in self.subscribers:
                    subscriber.waiting = [*subscriber.waiting, window.as_readonly()][-SUBSCRIPTION_SIZE:]

    @precondition(lambda self: self.subscribers)
    @rule(pick=picks)
    def read(self, pick):
        subscriber = choose(self.subscribers, pick)
        with contextlib.nullcontext() if subscriber.waiting else pytest.raises(queue.Empty):
            self.hold(subscriber.subscription.get_nowait(), subscriber.waiting.pop(0))

    @precondition(lambda self: self.subscribers)
    @rule(pick=picks)
    def unsubscribe(self, pick):
        self.subscribers.pop(pick % len(self.subscribers)).subscription.close()

    # The worker

    def ask(self, *request):
        self.pipe.send(request)
        assert receive(self.pipe) == [bytes(window.data) for window in self.taken]

    @precondition(lambda self: not self.pipe)
    @rule()
    def fork(self):
        _, self.pipe = self.children.talk(serve, self, method="fork")
        self.taken = [window for _, window in self.held]
        receive(self.pipe)

    @precondition(lambda self: self.pipe and self.waiting())
    @rule(how=st.sampled_from(["claim", "get"]))
    def worker_takes_an_item(self, how):
        item = self.waiting()[0]
        item.claimed = True
        if how == "get":
            self.items.remove(item)
        self.taken.append(item.window)
        self.ask(how)

    @precondition(lambda self: self.pipe and self.tickets)
    @rule(pick=picks)
    def worker_loads(self, pick):
        ticket = choose(self.tickets, pick)
        if ticket.window.block in self.living():
            ticket.loaded = True
            self.taken.append(ticket.window)
            self.ask("load", ticket.pickled)

    @precondition(lambda self: self.pipe and self.stored)
    @rule(pick=picks)
    def worker_reads_the_store(self, pick):
        name = choose(sorted(self.stored), pick)
        self.taken.append(self.stored[name])
        self.ask("read", name)

    @precondition(lambda self: self.pipe)
    @rule()
    def kill(self):
        self.children.end()
        self.pipe.close()
        self.pipe, self.taken = None, []
        wait_until(lambda: not self.host.stats().buffers)  # the daemon has buried it
        for item in [item for item in self.items if item.claimed]:
            self.fail(item)

    # What must always hold. Bytes in a pickle or a queue are checked as they arrive, at the latest in `teardown`.

    @invariant()
    def every_buffer_in_reach_has_its_bytes(self):
        for buffer, window in self.held:
            assert np.array_equal(buffer.numpy(), window.data)
        assert sorted(self.client.store) == sorted(self.stored)
        for name, window in self.stored.items():
            assert np.array_equal(self.client.store[name].numpy(), window.data)
        if self.pipe:
            self.ask("show")

    @invariant()
    def the_counts_agree(self):
        assert self.pool.stats().buffers == len(self.living())
        assert (self.queue.qsize(), self.queue.dead_letter.qsize()) == (len(self.waiting()), len(self.letters))
        for subscriber in self.subscribers:
            assert subscriber.subscription.qsize() == len(subscriber.waiting)

    def teardown(self):
        try:
            if self.pipe:
                self.kill()
            while self.items:
                self.get()
            while self.letters:
                self.get_a_dead_letter()
            while self.subscribers:
                while self.subscribers[-1].waiting:
                    self.read(0)
                self.unsubscribe(-1)
            while self.tickets:
                self.load(0)
                self.tickets.pop()
        finally:
            self.client.store.clear()
            self.held = self.queue = self.topic = None
        assert self.pool.stats().used == self.client.pool(MESSAGE_POOL).stats().used == 0
        self.client.remove_pool(self.pool)


def test_buffers_live_exactly_as_long_as_the_model_says(client):
    run_state_machine_as_test(lambda: Program(client), settings=settings(max_examples=50, stateful_step_count=60))
