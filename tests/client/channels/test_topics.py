import contextlib
import os
import pickle
import queue
import signal
import threading

import numpy as np
import pytest

import ipcmem
from tests.support import MiB, kill, linger, pattern, receive, server_of, suspend, wait_until


def test_all_subscribers_read_one_read_only_copy(client, host):
    topic = client.topic("frames")
    topic.publish("before anyone listens")
    subscriptions = [client.topic("frames").subscribe() for _ in range(8)]
    topic.publish({"frame": pattern(1, MiB)})
    assert host.stats().used == MiB
    frames = [subscription.get_nowait()["frame"] for subscription in subscriptions]
    assert len({frame.ctypes.data for frame in frames}) == 1 and np.array_equal(frames[7], pattern(1, MiB))
    assert not frames[0].flags.writeable
    topic.delete()


def test_a_full_subscriber_blocks_and_then_nobody_gets_the_item(client):
    topic = client.topic()
    roomy, lossy, tight = topic.subscribe(), topic.subscribe(overflow="drop_oldest"), topic.subscribe(maxsize=1)
    topic.publish(1)
    with pytest.raises(queue.Full):
        topic.publish(2, timeout=0.02)
    assert tight.get() == 1
    topic.publish(3)
    topic.shutdown()
    assert (list(roomy), list(lossy), list(tight)) == ([1, 3], [1, 3], [3])
    with pytest.raises(ipcmem.ShutDown):
        topic.publish(4)
    assert list(topic.subscribe()) == []


def test_drop_oldest_keeps_the_newest_counts_the_rest_and_frees_them(client):
    pool = client.register_pool("few", kind="host", capacity=4 * MiB)
    topic = client.topic(pool=pool)
    with topic.subscribe(maxsize=3, overflow="drop_oldest") as subscription:
        for number in range(50):
            topic.publish(np.full(MiB, number, "uint8"), timeout=0)
        assert [subscription.get()[0] for _ in range(3)] == [47, 48, 49] and subscription.dropped == 47
    with pytest.raises(ValueError, match="overflow"):
        topic.subscribe(overflow="drop")
    with pytest.raises(TypeError, match="send the topic"):
        pickle.dumps(subscription)


def subscribe_and_stall(topic):
    with topic.subscribe(maxsize=2):
        linger()


@pytest.mark.parametrize("how", ["killed", "closed", "forgotten"])
def test_a_subscriber_that_is_gone_stops_blocking_and_gives_back_its_backlog(client, host, children, how):
    topic = client.topic()
    gone = [children.start(subscribe_and_stall, topic) if how == "killed" else topic.subscribe(maxsize=2)]
    topic.wait_for_subscribers(1, 60)
    topic.publish(host.empty(MiB))
    topic.publish(host.empty(MiB))
    threading.Timer(
        0.05, {"killed": lambda: kill(gone[0]), "closed": lambda: gone[0].close()}.get(how, gone.clear)
    ).start()
    topic.publish(host.empty(MiB), timeout=60)
    wait_until(lambda: host.stats().used == 0)
    with pytest.raises(TimeoutError, match="0 of 1"):
        topic.wait_for_subscribers(1, 0)


def listen(pipe, topic):
    with topic.subscribe(maxsize=2) as subscription:
        pipe.send(list(subscription))


def publish_many(topic, publisher):
    for number in range(500):
        topic.publish((publisher, number))


def test_every_subscriber_gets_every_publishers_items_in_order(client, children):
    topic = client.topic()
    listeners = [children.talk(listen, topic, method="fork")[1] for _ in range(3)]
    topic.wait_for_subscribers(3, 60)
    for publisher in [children.start(publish_many, topic, n, method="fork") for n in range(2)]:
        publisher.join()
    topic.shutdown()
    for pipe in listeners:
        assert sorted(receive(pipe), key=lambda item: item[0]) == [(p, n) for p in range(2) for n in range(500)]


def test_an_item_that_is_being_read_does_not_cost_the_newest_its_place(client):
    topic = client.topic()
    with topic.subscribe(maxsize=1, overflow="drop_oldest") as subscription:
        topic.publish(1)
        with subscription.claim():
            topic.publish(2)
            topic.publish(3)
        assert subscription.full() and subscription.get_nowait() == 3 and subscription.dropped == 1


def test_a_publisher_that_must_ask_a_stopped_daemon_reaches_all_subscribers_or_none(own_daemon):
    client = ipcmem.connect(own_daemon.address)
    session, topic, outcomes = client._session, client.topic(), set()
    patient, latest = topic.subscribe(maxsize=64), topic.subscribe(maxsize=1, overflow="drop_oldest")
    held = [client.pool("host").empty(1)._reference]
    for spare in range(2, 6):
        topic.publish("old")
        held += [held[0].twin(()) for _ in range(session.record_count - session.ref_count - spare)]
        suspend(server := server_of(own_daemon))
        try:
            with contextlib.suppress(queue.Full):
                topic.publish("new", timeout=0)
                outcomes.add("sent")
        finally:
            os.kill(server, signal.SIGCONT)
        del held[1:]
        outcomes.add(last := latest.get_nowait())
        assert patient.get_batch(64, 0)[-1] == last
    assert outcomes == {"old", "new", "sent"}
