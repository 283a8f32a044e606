"""Queues, topics and chains."""

import asyncio
import contextlib
import queue

import ipcmem
from ipcmem.client.channels.chain import new_chain
from ipcmem.client.objects.parcel import Parcel
from tests.crashes.cases.base import Case, seed_of
from tests.support import KiB, holds, pattern, wait_until


def drain(source):
    """The seeds of the items that can be had now, each checked."""
    seeds = []
    with contextlib.suppress(queue.Empty, ipcmem.ShutDown):
        while True:
            seeds.append(seed_of(source.get_nowait()))
    return seeds


class Put(Case):
    def set_up(self):
        self.queue = self.client.queue(maxsize=4)

    def act(self, say):
        for seed in (1, 2):
            self.queue.put(self.item(seed))
            say(seed)

    def meanwhile(self):
        self.queue.put(self.item(9), timeout=0)
        self.got = drain(self.queue)

    def check(self, said, killed):
        got = self.got + drain(self.queue)
        assert got.count(9) == 1
        got.remove(9)
        assert got == [1, 2][: len(got)] and len(got) >= len(said)


class PutDuringShutdown(Put):
    def act(self, say):
        with contextlib.suppress(ipcmem.ShutDown):
            super().act(say)

    def meanwhile(self):
        self.queue.put(self.item(9), timeout=0)
        self.queue.shutdown()
        self.got = [seed_of(item) for item in self.queue]

    def check(self, said, killed):
        super().check(said, killed)
        assert set(said) <= set(self.got), "a put returned, and the consumer had already stopped"


class Get(Case):
    lost_in_a_kill = 1  # once taken, an item is its consumer's

    def set_up(self):
        self.queue = self.client.queue(max_deliveries=5)
        for seed in (1, 2):
            self.queue.put(self.item(seed))

    def act(self, say):
        with contextlib.suppress(queue.Empty):
            say(seed_of(self.queue.get_nowait()))

    def meanwhile(self):
        self.got = drain(self.queue)

    def check(self, said, killed):
        got = self.got + drain(self.queue) + said
        assert len(set(got)) >= 2 - killed * self.lost_in_a_kill and 2 in got
        assert len(got) == len(set(got)) or (killed and not self.lost_in_a_kill)
        self.queue.shutdown()
        assert list(self.queue) == []


class Claim(Get):
    lost_in_a_kill = 0

    def act(self, say):
        with contextlib.suppress(queue.Empty), self.queue.claim(0) as item:
            say(seed_of(item))


class FailedClaim(Claim):
    def act(self, say):
        with contextlib.suppress(queue.Empty, ZeroDivisionError), self.queue.claim(0) as item:
            raise ZeroDivisionError(seed_of(item))


class Shutdown(Claim):
    def act(self, say):
        self.queue.shutdown()
        with contextlib.suppress(ipcmem.ShutDown):
            super().act(say)
            super().act(say)
            super().act(say)


class Batch(Case):
    """With one delivery each, so an item is lost if a death in a batch counts against it."""

    def set_up(self):
        self.queue = self.client.queue(max_deliveries=1)
        self.queue.put(self.item(1))
        self.queue.put(self.item(2))

    def act(self, say):
        with contextlib.suppress(queue.Empty), self.queue.claim_batch(4, 0) as items:
            say([seed_of(item) for item in items])

    def meanwhile(self):
        self.got = drain(self.queue)

    def check(self, said, killed):
        got = [*self.got, *drain(self.queue), *(seed for batch in said for seed in batch)]
        assert set(got) == {1, 2} and (killed or len(got) == 2) and not self.queue.dropped


class FailedBatch(Batch):
    def act(self, say):
        with contextlib.suppress(queue.Empty, ZeroDivisionError), self.queue.claim_batch(4, 0) as items:
            if len(items) > 1:
                raise ZeroDivisionError
            say([seed_of(items[0])])


class DeadLetter(Case):
    def set_up(self):
        self.failed = self.client.queue(maxsize=1)
        self.queue = self.client.queue(maxsize=1, max_deliveries=1, dead_letter=self.failed)
        self.queue.put(self.item(1))

    def act(self, say):
        self.client.queue(maxsize=1, dead_letter=self.failed)
        with contextlib.suppress(ZeroDivisionError), self.queue.claim(0):
            raise ZeroDivisionError

    def check(self, said, killed):
        assert drain(self.queue) + drain(self.failed) == [1] and not self.queue.full()
        self.failed.put("it is still there")


class OwnLetters(DeadLetter):
    """The item fails among the queue's own dead letters too, and goes to their end."""

    def set_up(self):
        self.queue = self.client.queue(maxsize=1, max_deliveries=1)
        self.failed = self.queue.dead_letter
        self.queue.put(self.item(1))
        for source in (self.queue, self.failed, self.failed):
            with contextlib.suppress(ZeroDivisionError), source.claim(0):
                raise ZeroDivisionError

    def act(self, say):
        self.client.queue(maxsize=1)
        with contextlib.suppress(ZeroDivisionError), self.failed.claim(0):
            raise ZeroDivisionError


class OwnedDeadLetter(DeadLetter):
    """The queue ends with the victim, whose claim is the last delivery."""

    def set_up(self):
        self.failed = self.client.queue(maxsize=1)

    def prepare(self):
        owned = self.client.queue(maxsize=1, max_deliveries=1, dead_letter=self.failed, owned=True)
        owned.put(self.item(1))
        self.claim = owned.claim()
        self.claim.__enter__()

    def act(self, say):
        self.claim.__exit__(ZeroDivisionError, ZeroDivisionError(), None)

    def check(self, said, killed):
        assert drain(self.failed) == [1]


class DropOldest(Case):
    def set_up(self):
        self.queue = self.client.queue(maxsize=1, max_deliveries=1, overflow="drop_oldest")
        self.queue.put(self.item(0))

    def act(self, say):
        self.queue.put(self.item(1))

    def meanwhile(self):
        self.queue.put(self.item(9), timeout=0)

    def check(self, said, killed):
        assert {1, 9} & set(drain(self.queue)) and not self.queue.stats().claims


class Ring(Case):
    """The victim waits on two queues, and then puts into one that the survivor's loop waits on."""

    def set_up(self):
        self.queues, self.loop = [self.client.queue(), self.client.queue()], asyncio.new_event_loop()
        self.waiting = self.loop.create_task(self.queues[0].aget())
        self.loop.run_until_complete(asyncio.sleep(0.001))

    def act(self, say):
        ipcmem.wait(self.queues, 0.001)
        self.queues[0].put(1)

    def check(self, said, killed):
        self.queues[0].put(9)
        assert self.loop.run_until_complete(asyncio.wait_for(self.waiting, 60)) in ([1] if not killed else [1, 9])
        self.loop.close()
        assert not any(q.stats().waiting_to_get for q in self.queues)


class Publish(Case):
    def set_up(self):
        self.topic = self.client.topic()
        self.patient = [self.topic.subscribe(maxsize=4) for _ in range(2)]
        self.latest = self.topic.subscribe(maxsize=1, overflow="drop_oldest")
        self.topic.publish(self.item(0))

    def act(self, say):
        self.topic.publish(self.item(1))
        say(1)

    def meanwhile(self):
        self.topic.publish(self.item(9), timeout=0)

    def check(self, said, killed):
        for subscription in self.patient:
            assert sorted(drain(subscription)) in [[0, 1, 9]] + [[0, 9]] * (not said)
        assert {1, 9} & set(drain(self.latest))
        for seed in range(4):  # no cell has been lost to a reservation
            self.topic.publish(self.item(seed), timeout=0)
        self.latest.close()


class Subscribe(Case):
    def set_up(self):
        self.topic = self.client.topic()

    def act(self, say):
        with self.topic.subscribe(maxsize=3) as subscription:
            self.topic.publish(self.item(1))
            self.topic.publish(self.item(2))
            assert seed_of(subscription.get_nowait()) in (1, 9)

    def meanwhile(self):
        with self.topic.subscribe() as own:
            self.topic.publish(self.item(9), timeout=0)
            assert drain(own) == [9]

    def check(self, said, killed):
        for seed in range(5):
            self.topic.publish(self.item(seed), timeout=0)
        wait_until(lambda: self.pool.stats().buffers == len(self.bystanders))


class Unbounded(Case):
    """The victim's put overflows the first queue of a chain."""

    def set_up(self):
        self.chain = new_chain(self.client._session)
        for _ in range(63):
            self.put("filler")

    def put(self, obj):
        assert self.chain.send(self.chain.write(Parcel(self.client._session, obj), 0), 0)

    def take(self):
        if delivery := self.chain.take(0):
            return delivery.consume()

    def drain(self):
        return [item for item in iter(self.take, None) if item != "filler"]

    def prepare(self):
        self.put("filler")

    def act(self, say):
        for number in (1, 2):
            self.put(number)
            say(number)

    def meanwhile(self):
        self.put(9)
        self.got = self.drain()

    def check(self, said, killed):
        got = self.got + self.drain()
        got.remove(9)
        assert got == [1, 2][: len(got)] and len(got) >= len(said)


class Bounded(Case):
    """The victim and the survivor both want a chain's last place."""

    def set_up(self):
        self.chain = new_chain(self.client._session, 1)

    def put(self, number):
        return self.chain.send(self.chain.write(Parcel(self.client._session, number), 0), 0)

    def act(self, say):
        say(self.put(1))

    def meanwhile(self):
        self.has_put = self.put(9)

    def check(self, said, killed):
        got = [delivery.consume() for delivery in iter(lambda: self.chain.take(0), None)]
        assert got == ([9] if self.has_put else [1]) or (killed and not self.has_put and not got)
        assert killed or said == [not self.has_put]
        assert self.put(2) and not self.put(3)


class Unlink(Unbounded):
    """The victim's get finds that queue drained."""

    def set_up(self):
        super().set_up()
        for item in ("filler", 1, 2):
            self.put(item)
        for _ in range(64):
            self.take()

    def prepare(self):
        pass

    def act(self, say):
        say(self.take())

    def check(self, said, killed):
        got = [item for item in self.got + self.drain() + said if item]
        assert len(got) == len(set(got)) >= 3 - killed and {2, 9} <= set(got)


class Abandon(Case):
    """The last reference to a queue that still has items, one of them a queue."""

    def prepare(self):
        self.queues = [self.client.queue(), self.client.queue()]
        self.queues[1].put(self.item(1))
        self.queues[0].put([self.queues[1], pattern(2, 8 * KiB), pattern(3, 8 * KiB)])
        self.queues[0].put(self.item(2))

    def act(self, say):
        self.queues.pop()
        assert holds(ipcmem.buffer_of(self.queues[0].get()[1]), 2), "a wrong byte"
        self.queues.pop()
