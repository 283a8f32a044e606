import contextlib
import os
import signal
import threading

import numpy as np
import pytest

import ipcmem
from tests.gpu import kernels
from tests.support import MiB, churn, finish, kill, pattern, receive, wait_until


@pytest.fixture
def store(client):
    yield client.store
    client.store.clear()


def test_it_is_a_mapping(store):
    store["a"], store["b"] = 1, None
    assert dict(store) == {"a": 1, "b": None} and len(store) == 2 and "b" in store and 5 not in store
    assert store.get("c") is None and store.get("c", 3) == 3 and store.pop("a") == 1
    for missing in (lambda: store["a"], lambda: store.__delitem__("a")):
        with pytest.raises(KeyError, match="a"):
            missing()
    with pytest.raises(ValueError, match="name ''"):
        store[""] = 1


def store_and_die(store):
    store["weights"] = {"w": pattern(1, MiB), "b": np.ones(3)}
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_value_outlives_its_writer_and_comes_back_read_only(store, host, children):
    children.start(store_and_die, store).join()
    churn(host, MiB, 4)
    value = store["weights"]
    assert np.array_equal(value["w"], pattern(1, MiB))
    for array in value.values():
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    store.get("weights", writable=True)["b"][0] = 9
    assert value["b"][0] == 9


def test_readers_keep_a_replaced_or_deleted_value(store, host):
    version, old = store.put("v", pattern(1, MiB)), store["v"]
    assert store.put("v", pattern(2, MiB)) == version + 1
    new = store["v"]
    del store["v"]
    churn(host, MiB, 4)
    assert np.array_equal(old, pattern(1, MiB)) and np.array_equal(new, pattern(2, MiB))
    del old, new
    assert host.stats().used == 0


def test_a_failed_replacement_leaves_the_old_value(client, store):
    store["v"] = "old"
    with pytest.raises(ipcmem.PoolExhausted):
        store.put("v", pattern(1, 2 * MiB), pool=client.register_pool("small", kind="host", capacity=MiB))
    assert store["v"] == "old"


def replace_forever(pipe, store):
    for number in range(10**9):
        store["v"] = [np.full(20_000, number), np.full(5, number)]
        if number == 100:
            pipe.send("busy")


@pytest.mark.kills_busy_workers
def test_a_reader_never_sees_half_of_a_replacement(store, children):
    writer, pipe = children.talk(replace_forever, store)
    versions = []
    for version, (large, small) in store.watch("v", timeout=60):
        assert large.min() == large.max() == small[0]
        versions.append(version)
        if pipe.poll() and len(versions) > 20:
            break
    kill(writer)
    large, small = store["v"]
    assert versions == sorted(set(versions)) and large.min() == large.max() == small[0]


def test_wait_returns_once_there_is_a_value(store):
    with pytest.raises(TimeoutError, match='"late"'):
        store.wait("late", 0.05)
    threading.Timer(0.05, store.put, ("late", 5)).start()
    assert store.wait("late") == 5


def test_watch_sees_a_name_that_comes_back(store):
    store["v"], store["v"] = 1, 2
    watch = store.watch("v", timeout=0.05)
    version, value = next(watch)
    del store["v"]
    with pytest.raises(TimeoutError):
        next(watch)
    store["v"] = 3
    assert value == 2 and next(watch) == (version + 1, 3)


def test_a_name_that_comes_back_has_a_newer_version_whatever_else_was_deleted_since(store):
    store["other"] = 0
    last = [store.put("v", number) for number in range(3)][-1]
    del store["v"], store["other"]
    assert store.put("v", "back") > last


@pytest.mark.unaudited("it ends its daemon")
def test_the_daemons_death_ends_a_wait(own_daemon):
    threading.Timer(0.05, os.kill, (own_daemon.pid, signal.SIGKILL)).start()
    with pytest.raises(ipcmem.DaemonUnavailable):
        ipcmem.connect(own_daemon.address).store.wait("never")


def store_late_bytes(pipe, store, pool, seconds):
    buffer = pool.zeros(1000)
    kernels.fill_late(buffer, 2, seconds)
    pipe.send("writing")
    store["v"] = buffer


@pytest.mark.gpu
def test_a_value_replaces_the_old_one_only_once_its_gpu_work_is_done(store, device, children):
    store["v"] = device.zeros(1000)
    doomed, pipe = children.talk(store_late_bytes, store, device, 5)
    receive(pipe)
    wait_until(lambda: device.stats().in_transit)
    kill(doomed)
    assert not store["v"].copy_to_host().any()
    writer, pipe = children.talk(store_late_bytes, store, device, 0.5)
    finish(writer)
    assert store["v"].ready and (store["v"].copy_to_host() == 2).all()


def race(pipe, store, how, mine):
    pipe.send("ready")
    pipe.recv()
    if how == "setdefault":
        pipe.send([store.setdefault(str(number), mine) for number in range(200)])
    elif how == "pop":
        pipe.send([value for number in range(200) if (value := store.pop(str(number), None)) is not None])
    else:
        popped = []
        with contextlib.suppress(KeyError):
            while True:
                popped.append(store.popitem()[1])
        pipe.send([*popped, *store.values()])


def run_race(children, store, how):
    pipes = [children.talk(race, store, how, mine, method="fork")[1] for mine in range(3)]
    for step in (receive, lambda pipe: pipe.send("go")):
        list(map(step, pipes))
    return [receive(pipe) for pipe in pipes]


@pytest.mark.parametrize("how", ["pop", "popitem"])
def test_each_value_is_popped_once(store, children, how):
    store.update({str(number): number for number in range(200)})
    assert sorted(value for popped in run_race(children, store, how) for value in popped) == list(range(200))


def test_racing_defaults_agree(store, children):
    assert run_race(children, store, "setdefault") == [[store[str(number)] for number in range(200)]] * 3


class Outrun:
    """Each time that it is loaded, a writer replaces it."""

    def __init__(self, store, number, breaks=False):
        self.state = store, number, breaks

    def __reduce__(self):
        return outrun, self.state


def outrun(store, number, breaks):
    if breaks and number:
        raise ZeroDivisionError
    store["value"] = Outrun(store, number + 1, breaks)
    return number


def test_a_pop_beside_a_steady_writer_ends_and_deletes_only_what_it_returns(store):
    store["value"] = Outrun(store, 0)
    assert (store.pop("value"), store["value"]) == (1, 2)


@pytest.mark.parametrize("number", [0, 1])
def test_a_value_that_a_pop_cannot_load_stays(store, number):
    store["value"] = Outrun(store, number, breaks=True)
    with pytest.raises(ZeroDivisionError):
        store.pop("value")
    assert "value" in store


def test_going_through_the_values_skips_those_that_are_deleted_meanwhile(store):
    store.update(a=1, b=2, c=3)
    items, values = iter(store.items()), iter(store.values())
    assert (next(items), next(values)) == (("a", 1), 1)
    del store["b"]
    assert (list(items), list(values)) == ([("c", 3)], [3])


@pytest.mark.parametrize("size", [16, MiB])
def test_a_shared_object_is_as_writable_as_the_value_that_holds_it(client, store, size):
    store["value"] = [client.share({"inner": client.share(pattern(1, size))})]
    for writable in (False, True):
        array = store.get("value", writable=writable)[0]["inner"]
        assert array.flags.writeable == writable and (array == pattern(1, size)).all()
