"""Nothing that a client writes into shared memory may stop the daemon."""

import contextlib
import mmap
import os
import random
import signal
import socket

import numpy as np
import pytest

import ipcmem
from ipcmem import protocol as p
from ipcmem.client.references.reference import reference_to
from tests.support import KiB, MiB, dumps, is_running, receive, wait_until
from tests.support.raw_clients import Raw

QUEUE_HEADER_BYTES = 1536


def shared_words(fd):
    """The parts of a sparse file that are in use, as arrays."""
    words, end = np.frombuffer(mmap.mmap(fd, 0), np.uint64), 0
    with contextlib.suppress(OSError):
        while True:
            begin = os.lseek(fd, end, os.SEEK_DATA)
            end = os.lseek(fd, begin, os.SEEK_HOLE)
            yield words[begin // 8 : end // 8]


def scribble(rng, words, share):
    """Near misses get past more checks than noise does."""
    used = np.flatnonzero(words.copy())  # the daemon writes too
    if used.size:
        at = np.minimum(rng.choice(used, int(used.size * share) + 1), words.size - 2)
        at += rng.random(at.size) < 0.2
        flipped = words[at] ^ np.uint64(1) << rng.integers(0, 64, at.size, np.uint64)
        noise, ones = rng.integers(0, 1 << 64, at.size, np.uint64), np.full(at.size, (1 << 64) - 1, np.uint64)
        choices = [flipped, noise, ones, np.zeros_like(ones), words[rng.choice(used, at.size)], words[at - 1]]
        words[at] = np.choose(rng.integers(0, len(choices), at.size), choices)


def hold_some_of_everything(pipe, address):
    client = ipcmem.connect(address)
    buffers = [client.pool("host").empty(size) for size in (1, 4 * KiB, 64 * KiB) for _ in range(20)]
    held = [dumps(buffer) for buffer in buffers[::4]]
    for number in range(8):
        name = f"{os.getpid()} {number}"
        queue, topic = client.queue(name, dead_letter="failed"), client.topic(name)
        held += [queue, topic, topic.subscribe(), topic.subscribe(), topic.subscribe()]
        client.store[name] = buffers[number::8]
        for buffer in buffers[number::16]:
            queue.put(buffer)
            topic.publish(buffer)
        held.append(queue.claim())
        held[-1].__enter__()
    pipe.send("holding")
    pipe.recv()


def message_segment(raw):
    """The descriptor of the first segment of messages."""
    grants = (raw.call(p.GrantSegment(segment, False)) for segment in range(1, 100))
    with raw._target.dial() as connection:
        connection.send(p.encode(p.Fetch(next(grant for grant in grants if grant.pool.name == p.MESSAGE_POOL).grant)))
        return socket.recv_fds(connection, KiB, 1)[1][0]


@pytest.mark.parametrize("where", ["ledger", "messages", "both"])
@pytest.mark.unaudited("it corrupts the ledger")
def test_garbage_in_shared_memory_does_not_stop_the_daemon(target, children, where):
    """The clients are lost, since they trust what they share, so this process never becomes a full one."""
    holders = [children.talk(hold_some_of_everything, target.address, method="fork") for _ in range(4)]
    assert all(receive(pipe) == "holding" for _, pipe in holders)
    raw, rng = Raw(target), np.random.default_rng(7)
    with target.dial() as connection:
        connection.send(p.encode(p.Hello()))
        files = {"ledger": socket.recv_fds(connection, KiB, 1)[1][0], "messages": message_segment(raw)}
    parts = [words for name, fd in files.items() if where in (name, "both") for words in shared_words(fd)]
    for fd in files.values():
        os.close(fd)
    assert parts
    pools = [raw.call(p.FindPool(name)).id for name in ("host", p.MESSAGE_POOL)]
    names = [(space, name) for space in ("store", "queue", "topic") for name in raw.call(p.ListNames(space))]
    for turn, (space, name) in enumerate(random.Random(7).sample(names, len(names))):
        for words in parts:
            scribble(rng, words, turn / 500)
        if turn % 25 == 10:
            holders.pop()[0].kill()
            os.kill(server := raw.call(p.GetStatus()).server_pid, signal.SIGTERM)  # the next reads the ledger anew
            wait_until(lambda server=server: not is_running(server))
            del raw.dealer
        if not (named := raw.call(p.LookUp(space, name))):
            continue  # it looked deleted
        requests = [p.GetStatus(), p.Collect(0), p.MakeRoom(pools[turn % 2], 512 << turn % 8, True)]
        requests += [
            p.MoveDeadLetters(),
            p.DeleteChannel(space, name, named.block, named.generation),
            p.Unbind(space, name),
        ]
        for request in requests:
            raw.call(request)
    wait_until(lambda: raw.call(p.GetStatus()).clients == 0)
    for pool in pools:
        raw.call(p.Trim(pool))


@pytest.mark.unaudited("it corrupts the ledger")
def test_status_survives_a_subscriber_that_is_listed_twice(target):
    topic, raw = target.client.topic("topic"), Raw(target)
    with topic.subscribe(), topic.subscribe(), open(message_segment(raw), "r+b") as file:
        words = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint64)
        named = raw.call(p.LookUp("topic", "topic"))
        cells = (reference_to(target.client._session, named.block, named.generation).place[2] + QUEUE_HEADER_BYTES) // 8
        second = words[cells + 1]
        assert words[cells] and second
        words[cells + 1] = words[cells]
        assert len(raw.call(p.GetStatus()).topics[0].subscribers) == 1
        words[cells + 1] = second


@pytest.mark.unaudited("it corrupts the ledger")
def test_garbage_in_a_messages_list_is_not_counted(target):
    target.client.store["value"] = target.client.pool("host").empty(4 * KiB), bytes(MiB)
    raw = Raw(target)
    with open(message_segment(raw), "r+b") as file:
        words = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint64)
    named = raw.call(p.LookUp("store", "value"))
    listed = reference_to(target.client._session, named.block, named.generation).place[2] // 8
    assert words[listed] == 1
    words[listed] = 1 << 40
    assert raw.call(p.GetStatus()).values[0].bytes == 4 * KiB
