"""A fence is a word in shared memory, so here a process writes its counter where the GPU would."""

import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ipcmem
from ipcmem import protocol
from ipcmem.client.memory.pool import message_pool
from ipcmem.client.objects.parcel import Parcel, fences_in, write_message
from tests.support import (
    PATIENCE,
    MiB,
    dumps,
    holds,
    is_stopped,
    kill,
    kill_server,
    pattern,
    python,
    receive,
    wait_until,
    write_counter,
)


def send_fenced(pipe, pool):
    session = pool._session
    counter = session.link.call(protocol.GrantCounter())
    while True:
        promised, reached = pipe.recv()
        buffer = pool.copy_from(pattern(promised))
        buffer._reference.add_fences((write_counter(session, counter, promised, reached),))
        pipe.send(buffer)


@pytest.fixture
def pool(own_daemon):
    return ipcmem.connect(own_daemon.address).pool("host")


class Sender:
    def __init__(self, children, pool):
        self.process, self._pipe = children.talk(send_fenced, pool, method="fork")

    def send(self, promised, reached):
        self._pipe.send((promised, reached))
        return receive(self._pipe)


def test_the_first_access_waits_for_the_fence(pool, children):
    sender = Sender(children, pool)
    first, second = sender.send(1, 0), sender.send(2, 0)
    assert not first.ready and not first.wait(0.02)
    seen = []
    reader = threading.Thread(target=lambda: seen.append(holds(first, 1)))
    reader.start()
    reader.join(0.05)
    assert not seen
    sender.send(2, 1)
    reader.join()
    assert seen == [True] and first.ready and not second.ready


def test_a_pending_fence_is_forwarded_and_a_passed_one_is_not(pool, children):
    sender = Sender(children, pool)
    buffer = sender.send(1, 0)
    assert not pickle.loads(dumps(buffer)).ready
    sender.send(1, 1)
    assert pickle.loads(dumps(buffer))._reference.fences is None


def test_each_buffer_of_an_item_waits_for_its_own_fence(own_daemon, pool, children):
    sender, queue = Sender(children, pool), ipcmem.connect(own_daemon.address).queue()
    queue.put([sender.send(1, 0), sender.send(2, 0)])
    first, second = queue.get()
    sender.send(2, 1)
    assert first.ready and not second.ready


def test_a_death_fails_only_the_fences_that_were_pending(pool, children):
    sender = Sender(children, pool)
    done, cut_short = sender.send(1, 0), sender.send(2, 1)
    kill(sender.process)
    for buffer in (cut_short, cut_short, pickle.loads(dumps(cut_short))):
        with pytest.raises(ipcmem.IncompleteBuffer):
            buffer.numpy()
    assert holds(done, 1)


def test_a_later_client_cannot_pass_a_failed_fence(pool, children):
    sender = Sender(children, pool)
    cut_short = sender.send(1, 0)
    kill(sender.process)
    wait_until(lambda: cut_short.ready)
    assert holds(Sender(children, pool).send(5, 5), 5)
    with pytest.raises(ipcmem.IncompleteBuffer):
        cut_short.numpy()


def test_the_next_server_gives_nobody_a_counter_that_is_in_use(mortal, children):
    pool = ipcmem.connect(mortal.address).pool("host")
    pending = (sender := Sender(children, pool)).send(1, 0)
    kill_server(mortal)
    assert holds(Sender(children, pool).send(5, 5), 5) and not pending.ready
    sender.send(1, 1)
    assert holds(pending, 1)


def become_another_program(pipe, pool, has_used_the_gpu):
    session, buffer = pool._session, pool.empty(MiB)
    if has_used_the_gpu:
        buffer._reference.add_fences((write_counter(session, session.link.call(protocol.GrantCounter()), 1, 0),))
    pipe.send(buffer)
    os.execvp("sleep", ["sleep", str(2 * PATIENCE)])


def test_a_process_that_has_used_the_gpu_is_not_gone_after_exec_but_only_at_its_end(host, children):
    process, pipe = children.talk(become_another_program, host, True, method="fork")
    pending = receive(pipe)
    wait_until(lambda: Path(f"/proc/{process.pid}/comm").read_text() == "sleep\n")
    for _ in range(2):  # once it has let these go, the daemon has had every chance to let the first go too
        receive(children.talk(become_another_program, host, False, method="fork")[1])
        wait_until(lambda: host.stats().buffers == 1)
    assert not pending.ready
    del pending
    assert host.stats().buffers == 1
    kill(process)
    wait_until(lambda: not host.stats().buffers)


def test_a_stopped_sender_has_not_failed(pool, children):
    sender = Sender(children, pool)
    buffer = sender.send(1, 0)
    os.kill(sender.process.pid, signal.SIGSTOP)
    pool.stats()
    assert not buffer.wait(0.1)
    os.kill(sender.process.pid, signal.SIGCONT)
    sender.send(1, 1)
    assert holds(buffer, 1)


@pytest.mark.unaudited("it ends its daemon")
def test_the_daemons_death_ends_the_wait(own_daemon, pool, children):
    buffer = Sender(children, pool).send(1, 0)
    os.kill(own_daemon.pid, signal.SIGKILL)
    with pytest.raises(ipcmem.DaemonUnavailable):
        buffer.wait()


def test_ctrl_c_ends_the_wait(pool, children):
    buffer = Sender(children, pool).send(1, 0)
    code = """
import pickle, signal, sys
buffer = pickle.load(sys.stdin.buffer)
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    buffer.numpy()
except KeyboardInterrupt:
    print("interrupted")
"""
    assert python(code, input=dumps(buffer), text=False).stdout == b"interrupted\n"


def bind_fenced(buffer, fence):
    """Stores it as `store.put` does after a copy on the GPU."""
    session = buffer._reference.session
    buffer._reference.add_fences((fence,))
    message = write_message(message_pool(session), Parcel(session, buffer), 0)
    session.link.call(protocol.Bind("store", "v", *message.name, fences=fences_in(message)))


def store_fenced(pipe, pool):
    session = pool._session
    counter = session.link.call(protocol.GrantCounter())
    while True:
        promised, reached = pipe.recv()
        bind_fenced(pool.copy_from(pattern(promised)), write_counter(session, counter, promised, reached))
        pipe.send("bound")


@pytest.mark.parametrize("passed", [0, 1, 2])
def test_a_stored_value_stays_until_a_later_one_is_complete(own_daemon, pool, children, passed):
    store = ipcmem.connect(own_daemon.address).store
    store["v"] = pool.copy_from(pattern(0))
    writer, pipe = children.talk(store_fenced, pool, method="fork")
    for step in [(1, 0), (2, 0), (3, passed)]:
        pipe.send(step)
        receive(pipe)
    assert pool.stats().buffers == 4 - passed and not pool.stats().in_transit
    threading.Timer(0.1, writer.kill).start()
    assert holds(store["v"], passed)  # it waits for the newest, and then makes do
    wait_until(lambda: pool.stats().buffers == 1)


def test_a_name_whose_only_value_fails_is_gone(own_daemon, pool, children):
    store = ipcmem.connect(own_daemon.address).store
    writer, pipe = children.talk(store_fenced, pool, method="fork")
    pipe.send((1, 0))
    receive(pipe)
    assert list(store) == ["v"]
    kill(writer)
    assert store.get("v") is None and not list(store)


# The daemon stops itself once, just after it has found that a pool has no room.
STOPS_TO_REFUSE = """
import os, signal
from ipcmem.server.allocator.arena import Arena

look = Arena.largest_fit

def look_and_stop(*arguments):
    Arena.largest_fit = look
    largest = look(*arguments)
    os.kill(os.getpid(), signal.SIGSTOP)
    return largest

Arena.largest_fit = look_and_stop
"""


def test_a_fence_that_passes_while_the_daemon_looks_for_room_causes_no_refusal(start):
    target = start(STOPS_TO_REFUSE)
    pool = target.client.register_pool("p", kind="host", capacity="8MiB")
    session, server = pool._session, target.pid
    counter = session.link.call(protocol.GrantCounter())
    target.client.store["v"] = pool.empty(4 * MiB)
    bind_fenced(pool.empty(4 * MiB), write_counter(session, counter, 1, 0))
    with ThreadPoolExecutor() as threads:
        allocated = threads.submit(pool.empty, 3 * MiB)
        try:
            wait_until(lambda: is_stopped(server))
        finally:
            write_counter(session, counter, 1, 1)
            os.kill(server, signal.SIGCONT)
        assert allocated.result().nbytes == 3 * MiB


def test_a_value_whose_fence_has_failed_is_refused(own_daemon, pool, children):
    client, sender = ipcmem.connect(own_daemon.address), Sender(children, pool)
    client.store["v"], cut_short = "old", sender.send(1, 0)
    kill(sender.process)
    wait_until(lambda: cut_short.ready)
    message = write_message(message_pool(client._session), Parcel(client._session, cut_short), 0)
    with pytest.raises(ipcmem.IncompleteBuffer):
        client._session.link.call(protocol.Bind("store", "v", *message.name, fences=fences_in(message)))
    with pytest.raises(ipcmem.IncompleteBuffer):
        client.store["v"] = cut_short
    assert client.store["v"] == "old"
