"""Buffers, their pickles, forks and stored values."""

import contextlib
import itertools
import os
import pickle

import ipcmem
from ipcmem import protocol
from tests.crashes.cases.base import Case, seed_of
from tests.support import KiB, dumps, fill, holds, pattern, start_lending


class Allocate(Case):
    def act(self, say):
        first, second = self.pool.copy_from(pattern(1)), self.pool.copy_from(pattern(2))
        assert holds(first, 1) and holds(second, 2), "a wrong byte"


class Borrow(Case):
    """The victim borrows a larger block, and the daemon takes the loan's tail for the survivor."""

    pools = itertools.count()

    def set_up(self):
        self.small = self.client.register_pool(f"lender {next(self.pools)}", kind="host", capacity=256 * KiB)
        start_lending(self.small, 32 * KiB)

    def act(self, say):
        with contextlib.suppress(ipcmem.PoolExhausted):  # the survivor may have filled the pool
            loans = [self.small.copy_from(pattern(seed, 9 * KiB)) for seed in (1, 2)]
            assert holds(loans.pop(), 2) and holds(loans.pop(), 1), "a wrong byte"

    def meanwhile(self):
        self.filling = fill(lambda seed: self.small.copy_from(pattern(seed + 10, 4 * KiB)))

    def check(self, said, killed):
        assert all(holds(buffer, seed) for seed, buffer in enumerate(self.filling, 10))
        self.filling.clear()
        assert self.small.empty(256 * KiB).nbytes
        self.client.remove_pool(self.small)


class Pickle(Case):
    def prepare(self):
        self.buffers = [self.pool.copy_from(pattern(1))]

    def act(self, say):
        say(dumps(self.buffers.pop()))

    def check(self, said, killed):
        assert all(holds(pickle.loads(ticket), 1) for ticket in said)
        self.client._session.link.call(protocol.Collect(0))  # a ticket that was written and never sent


class Unpickle(Case):
    def set_up(self):
        self.ticket = dumps(self.pool.copy_from(pattern(1)))

    def act(self, say):
        buffer = pickle.loads(self.ticket)
        with contextlib.suppress(ipcmem.StaleBuffer):  # the survivor may have used the pickle up
            assert holds(buffer, 1), "a wrong byte"
            say("got it")

    def meanwhile(self):
        self.got = []
        self.act(self.got.append)

    def check(self, said, killed):
        assert killed or said or self.got


class Fork(Case):
    def prepare(self):
        self.buffers = [self.pool.copy_from(pattern(seed)) for seed in range(2)]

    def act(self, say):
        if not (child := os.fork()):
            os._exit(not all(holds(buffer, seed) for seed, buffer in enumerate(self.buffers)))
        self.buffers.clear()
        assert not os.waitpid(child, 0)[1]


class LastReader(Case):
    """Two readers of one `Shared` write to what they get, and either may be the last."""

    def set_up(self):
        shared = self.client.share(pattern(1, 8 * KiB))
        self.pickles = [pickle.dumps(shared), pickle.dumps(shared)]

    def read(self, number):
        array = pickle.loads(self.pickles[number])
        assert (array == pattern(1, 8 * KiB)).all(), "a wrong byte"
        array[:] = number

    def act(self, say):
        self.read(0)

    def meanwhile(self):
        self.read(1)

    def check(self, said, killed):
        self.client._session.link.call(protocol.Collect(0))


class Store(Case):
    def set_up(self):
        self.client.store["value"] = self.item(0)

    def act(self, say):
        old = self.client.store["value"]
        self.client.store["value"] = self.item(1)
        say(seed_of(old))

    def meanwhile(self):
        self.client.store["value"] = self.client.store["value"]

    def check(self, said, killed):
        assert seed_of(self.client.store.pop("value")) in [1] + [0] * (not said)
