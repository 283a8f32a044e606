import copy
import errno
import os
import pickle
import queue
import signal
import threading
import time

import pytest

import ipcmem
from ipcmem.protocol import MESSAGE_POOL
from tests.gpu import kernels
from tests.support import TAKERS, Loads, MiB, churn, finish, holds, kill, linger, pattern, python, receive, wait_until


def test_it_behaves_as_a_bounded_queue(client):
    q = client.queue(maxsize=2)
    assert q.empty() and not q.full() and q.maxsize == 2
    q.put(1)
    q.put_nowait(None)
    assert q.full() and q.qsize() == 2
    for refused in (lambda: q.put_nowait(3), lambda: q.put(3, timeout=0.02), lambda: q.put(3, False)):
        with pytest.raises(queue.Full):
            refused()
    assert [q.get(), q.get_nowait()] == [1, None]
    for refused in (q.get_nowait, lambda: q.get(timeout=0.02), lambda: q.get(True, 0), q.claim(0).__enter__):
        with pytest.raises(queue.Empty):
            refused()


def test_limits_are_refused_clearly(client):
    for settings in ({"maxsize": 0}, {"maxsize": 4097}, {"maxsize": 2.5}, {"max_deliveries": 0}):
        with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
            client.queue(**settings)
    q = client.queue(maxsize=4096)
    with pytest.raises(ValueError, match="timeout"):
        q.get(timeout=-1)
    q.put(b"x" * 10 * MiB)
    for number in range(4095):
        q.put(number)
    assert q.full() and len(q.get()) == 10 * MiB and [q.get() for _ in range(4095)] == list(range(4095))


def test_a_name_attaches_or_conflicts(client):
    first = client.queue("frames", maxsize=3, pool="host")
    first.put("kept")
    del first
    for settings in ({"maxsize": 4}, {"max_deliveries": 1}, {"pool": client.register_pool("p", kind="host")}):
        with pytest.raises(ipcmem.SettingsConflict, match=next(iter(settings))):
            client.queue("frames", **settings)
    again = client.queue("frames")
    assert (again.name, again.maxsize, again.get()) == ("frames", 3, "kept")
    again.delete()


def produce(address, producer, count):
    client = ipcmem.connect(address)
    q, pool = client.queue("work", maxsize=4), client.pool("host")
    for number in range(count):
        buffer = pool.empty(2, "int64")
        buffer.numpy()[:] = producer, number
        q.put(buffer)


def consume(pipe, address):
    pipe.send([tuple(buffer.numpy()) for buffer in ipcmem.connect(address).queue("work", maxsize=4)])


def test_many_producers_and_consumers_keep_each_producers_order(client, children):
    consumers = [children.talk(consume, client.address, method="fork")[1] for _ in range(3)]
    for producer in [children.start(produce, client.address, n, 3000, method="fork") for n in range(3)]:
        finish(producer)
    client.queue("work").shutdown()
    seen = [receive(pipe) for pipe in consumers]
    assert sorted(item for items in seen for item in items) == [(p, n) for p in range(3) for n in range(3000)]
    for items in seen:
        for producer in range(3):
            own = [item for item in items if item[0] == producer]
            assert own == sorted(own)
    client.queue("work").delete()


def put_and_die(q, pool):
    q.put({"frame": pool.copy_from(pattern(1))})
    os.kill(os.getpid(), signal.SIGKILL)


def wait_in_get(pipe, q):
    pipe.send("waiting")
    q.get()


def test_a_put_survives_its_producer_and_a_killed_reader_jams_nothing(client, host, children):
    q = client.queue()
    reader, pipe = children.talk(wait_in_get, q)
    receive(pipe)
    kill(reader)
    children.start(put_and_die, q, host).join()
    churn(host)
    assert host.stats().in_transit == 1 and holds(q.get(timeout=60)["frame"], 1)


def test_shutdown_lets_consumers_drain_and_stops_producers(client):
    q = client.queue(maxsize=1)
    q.put(1)
    threading.Timer(0.05, q.shutdown).start()
    with pytest.raises(ipcmem.ShutDown):
        q.put(2)
    assert list(q) == [1]
    with pytest.raises(ipcmem.ShutDown, match="shut down"):
        q.get()


def test_a_deleted_queue_frees_its_items_and_its_name(client, host):
    q, other = client.queue("q"), client.queue("q")
    q.put(host.empty(MiB))
    q.delete()
    assert host.stats().used == 0
    with pytest.raises(ipcmem.ShutDown, match="deleted"):
        other.get()
    successor = client.queue("q", maxsize=5)
    other.delete()
    successor.put(1)
    assert client.queue("q").get() == 1
    successor.delete()


def test_a_nameless_queue_lives_while_a_pickle_or_a_message_refers_to_it(client, host):
    inner, outer = client.queue(), client.queue()
    inner.put(host.copy_from(pattern(2)))
    inner.put(host.empty(MiB))
    outer.put({"reply_to": inner})
    ticket = pickle.dumps(outer)
    del inner, outer
    assert host.stats().buffers == 2
    assert holds(pickle.loads(ticket).get()["reply_to"].get(), 2)
    assert host.stats().used == client.pool(MESSAGE_POOL).stats().used == 0


def throw(error):
    raise error


@pytest.mark.parametrize("how", TAKERS)
@pytest.mark.parametrize("error", [ValueError, MemoryError])
def test_an_item_that_cannot_be_loaded_is_a_failed_delivery(client, how, error):
    q = client.queue(max_deliveries=2)
    q.put(Loads(throw, error("never")))
    q.put("next")
    for _ in range(2 if how == "claim" or error is MemoryError else 1):
        with pytest.raises(error, match="never"):
            TAKERS[how](q)
    assert TAKERS[how](q) == "next" and q.dropped == 1


@pytest.mark.parametrize("how", TAKERS)
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.EMFILE, "none left")], ids=repr)
def test_the_receivers_own_trouble_leaves_the_item(client, how, error):
    q = client.queue(max_deliveries=1)
    q.put(Loads(throw, error))
    with pytest.raises(type(error)):
        TAKERS[how](q)
    assert q.qsize() == 1 and not q.dropped


@pytest.mark.parametrize("how", TAKERS)
def test_an_item_that_there_is_no_memory_to_map_stays(client, host, children, monkeypatch, how):
    def refuse(*_):
        raise ipcmem.PoolExhausted("no room")

    q = client.queue(max_deliveries=1)
    finish(children.start(q.put, pattern(1, MiB), method="fork"))
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(client._session.segments, "map", refuse)
        TAKERS[how](q)
    assert (TAKERS[how](q) == pattern(1, MiB)).all()


def test_a_copy_of_something_that_holds_a_queue_reaches_that_queue(client):
    q = client.queue()
    copy.deepcopy({"out": q})["out"].put(1)
    assert q.get_nowait() == 1


def test_without_dead_letters_a_claim_that_keeps_raising_is_dropped(client, host, caplog):
    q = client.queue(max_deliveries=2, dead_letter=False)
    q.put(host.copy_from(pattern(3)))
    q.put("next")
    for _ in range(2):
        with pytest.raises(ZeroDivisionError), q.claim() as buffer:
            assert holds(buffer, 3)
            raise ZeroDivisionError
    del buffer
    with q.claim() as item:
        assert item == "next"
    assert q.empty() and q.dropped == 1 and "dropped an item" in caplog.text and host.stats().used == 0
    assert q.dead_letter is None


def test_ctrl_c_does_not_count_against_an_item(client):
    q = client.queue(max_deliveries=1)
    q.put(1)
    with pytest.raises(KeyboardInterrupt), q.claim():
        raise KeyboardInterrupt
    assert q.get_nowait() == 1


def claim_two(pipe, q):
    with q.claim() as first, q.claim() as second:
        pipe.send((first, second))
        linger()


def test_a_dead_consumers_claims_go_to_another_until_they_are_used_up(client, children):
    q = client.queue(max_deliveries=2)
    for item in "abc":
        q.put(item)
    for _ in range(2):
        worker, pipe = children.talk(claim_two, q, method="fork")
        assert receive(pipe) == ("a", "b") and q.qsize() == 1
        kill(worker)
        wait_until(lambda: q.qsize() == 3 or q.dropped == 2)
    assert q.get() == "c" and q.empty()


def test_a_queue_is_not_drained_while_an_item_is_claimed(client, children):
    q = client.queue()
    q.put("a")
    q.put("b")
    worker, pipe = children.talk(claim_two, q, method="fork")
    receive(pipe)
    q.shutdown()
    with pytest.raises(queue.Empty):
        q.get(timeout=0.05)
    worker.kill()
    assert sorted(q) == ["a", "b"]


def leave_the_claim(claim):
    claim.__exit__(None, None, None)


def test_a_forked_child_does_not_settle_its_parents_claim(client, children):
    q = client.queue()
    q.put("a")
    with pytest.raises(ZeroDivisionError), (claim := q.claim()):
        finish(children.start(leave_the_claim, claim, method="fork"))
        raise ZeroDivisionError
    assert q.get_nowait() == "a"


@pytest.mark.parametrize(
    "call", ["q.get()", "q.put(0); q.put(0)", "t.wait_for_subscribers(1)", "client.store.wait('x')"]
)
def test_blocked_calls_sleep_and_end_on_ctrl_c_or_the_daemons_death(call):
    code = f"""
import os, resource, signal, threading, ipcmem
def blocked():
    q, t = client.queue(maxsize=1), client.topic()
    try:
        {call}
    except (KeyboardInterrupt, ipcmem.DaemonUnavailable) as error:
        print(type(error).__name__)
with ipcmem.Daemon() as daemon:
    client = ipcmem.connect(daemon.address)
    client.queue().put(0)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    before = resource.getrusage(resource.RUSAGE_THREAD)
    blocked()
    after = resource.getrusage(resource.RUSAGE_THREAD)
    print(after.ru_nvcsw - before.ru_nvcsw < 200, after.ru_utime - before.ru_utime < 0.3)
    threading.Timer(0.2, os.kill, (daemon.pid, signal.SIGKILL)).start()
    try:
        blocked()
    except ipcmem.DaemonUnavailable:
        print("DaemonUnavailable")
"""
    assert python(code).stdout.split() == ["KeyboardInterrupt", "True", "True", "DaemonUnavailable"]


def send_while_writing(q, pool):
    buffer = pool.zeros(1000)
    kernels.fill_late(buffer, 7, seconds=1)
    q.put({"buffer": buffer, "tensor": buffer.torch()})


@pytest.mark.gpu
def test_a_message_carries_its_senders_fence(client, gpu_pool, children, torch):
    q = client.queue()
    gpu_pool.zeros(1000).torch().sum().item()
    sender = children.start(send_while_writing, q, gpu_pool)
    assert q.get(timeout=60)["tensor"].sum().item() == 7000
    finish(sender)


def claim_with_work_in_flight(pipe, q, pool):
    while seconds := pipe.recv():
        with q.claim():
            kernels.fill_late(pool.zeros(10), 1, seconds)
        pipe.send("left the block")


@pytest.mark.gpu
def test_a_claim_is_acknowledged_only_once_its_gpu_work_is_done(client, device, children):
    q = client.queue(maxsize=1)
    worker, pipe = children.talk(claim_with_work_in_flight, q, device)
    for item, seconds in (("finished", 0.2), ("cut short", 5)):
        q.put(item, timeout=60)
        pipe.send(seconds)
        receive(pipe)
    time.sleep(0.05)
    kill(worker)
    assert q.get(timeout=60) == "cut short"


def test_producers_that_wait_for_memory_do_not_starve_each_other(client):
    pool = client.register_pool("tight", kind="host", capacity=4 * MiB)
    q, held = client.queue(pool=pool), [pool.empty(MiB) for _ in range(4)]
    producers = [threading.Thread(target=q.put, args=([pattern(n, MiB) for n in range(3)],)) for _ in range(3)]
    for producer in producers:
        producer.start()
    while held:
        time.sleep(0.02)
        held.pop()
    assert [len(q.get(timeout=60)) for _ in producers] == [3] * 3
    for producer in producers:
        producer.join()
    with pytest.raises(ipcmem.PoolExhausted, match="whole capacity"):
        q.put([pattern(n, MiB) for n in range(5)])


def test_an_item_that_makes_its_consumer_exit_cannot_loop(client):
    q = client.queue(max_deliveries=1)
    q.put("poison")
    with pytest.raises(SystemExit), q.claim():
        raise SystemExit
    assert q.empty() and q.dropped == 1


def test_a_queue_whose_pool_is_gone_can_still_be_read_and_deleted(client):
    client.queue("q", pool=client.register_pool("p", kind="host")).put("kept")
    client.remove_pool("p")
    q = client.queue("q")
    with pytest.raises(ipcmem.PoolNotFound):
        q.put(pattern(1, MiB))
    assert q.get() == "kept"
    q.delete()


def test_shut_down_is_the_standard_librarys_too_where_that_has_one():
    assert issubclass(ipcmem.ShutDown, getattr(queue, "ShutDown", ipcmem.IpcMemError))
