"""Broadcasts on real Ray. test_ray.py runs these in a network namespace."""

import contextlib
import os
import re
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
import torch

import ipcmem
import ipcmem.torch
from ipcmem.client.objects import crossing
from ipcmem.ray import _agent, broadcast
from ipcmem.ray._coordinator import coordinator
from tests import support
from tests.ray.ray_support import Wire, client_of, get, in_agent, inside, kill_process, node_id, run, used
from tests.support import PATIENCE, ROOT, MiB, holds, pattern, python, status_of, wait_until

LARGE = 80 * MiB  # more chunks than are in flight at once


@pytest.fixture
def name():
    return f"weights {uuid.uuid4()}"


def filled(number, size=MiB):
    return {"number": number, "arrays": [np.full(size // 16, number) for _ in range(2)]}


def number_in(value):
    assert all(array.min() == array.max() == value["number"] for array in value["arrays"])
    return value["number"]


def latest(nodes, node, name):
    """The version, and the number that it is filled with."""
    version, value = next(client_of(nodes, node).store.watch(name, timeout=PATIENCE))
    return version, number_in(value)


def model():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 512))
    layers[2].weight = layers[0].weight
    return layers.requires_grad_(False)


def infer(name):
    loaded = ipcmem.torch.load_module(ipcmem.connect(), name)
    assert loaded[2].weight is loaded[0].weight
    return loaded(torch.ones(512)).tolist(), ipcmem.buffer_of(loaded[0].weight)._reference.name


def test_each_node_has_one_copy_of_a_module_for_all_its_workers(nodes, workers, name):
    wire = Wire(nodes, "b")
    run(workers["a1"], lambda: broadcast(name, model()))
    a1, a2, b1, b2 = (run(worker, infer, name) for worker in workers.values())
    assert a1 == a2 and b1 == b2 and a1[0] == b1[0] == pytest.approx(model()(torch.ones(512)).tolist(), abs=1e-5)
    assert sum(wire.chunks()) == MiB + 4096 and used(nodes, "a") == used(nodes, "b") < 1.2 * MiB


def test_each_node_has_one_copy_of_a_packed_dataset(nodes, workers, name):
    def publish():
        rows = ipcmem.connect().pack({"row": number, "array": np.full(100, number)} for number in range(12_000))
        broadcast(name, rows[1:])
        with pytest.raises(TypeError, match=r"cache.* belongs to one daemon"):
            broadcast(name, ipcmem.connect().cache(rows, MiB))
        return ipcmem.connect().pool("host").stats().used

    def read():
        rows = ipcmem.connect().store[name]
        return [row["row"] for row in rows if row["array"].tolist() == [row["row"]] * 100]

    size = run(workers["a1"], publish)
    assert run(workers["a2"], read) == run(workers["b1"], read) == list(range(1, 12_000))
    assert used(nodes, "a") == used(nodes, "b") == size < 12 * MiB


def test_an_object_that_is_larger_than_the_object_store_passes(nodes, name):
    version = broadcast(name, filled(1, 256 * MiB))
    assert latest(nodes, "b", name) == (version, 1)


def test_every_node_gives_it_the_same_version_whatever_it_has_stored_before(nodes, name):
    store = ipcmem.connect(in_agent(nodes, "b", lambda: ipcmem.connect().address)).store
    before = [store.put("other", number) for number in range(5)][-1]
    del store["other"]
    first = broadcast(name, filled(1))
    assert first > before and latest(nodes, "a", name) == latest(nodes, "b", name) == (first, 1)
    assert store.put(name, filled(2)) == first + 1
    assert broadcast(name, filled(3)) == first + 2
    assert latest(nodes, "a", name) == latest(nodes, "b", name) == (first + 2, 3)


def test_watchers_see_only_whole_versions_and_200_updates_leave_memory_flat(nodes, workers, name):
    def watch():
        seen = []
        for version, value in ipcmem.connect().store.watch(name, timeout=PATIENCE):
            seen.append((version, number_in(value)))
            del value
            if seen[-1][1] == 199:
                return seen

    watchers, versions = [workers[each].run.remote(watch) for each in ("a2", "b1")], []
    for number in range(200):
        versions.append(broadcast(name, filled(number, 4 * MiB)))
        # The old version, the new one, and an older one that a watcher still reads.
        assert all(client_of(nodes, node).pool("host").stats().buffers <= 3 for node in "ab")
    for seen in get(watchers):
        assert seen == sorted(set(seen)) and all(version == versions[number] for version, number in seen)
    wait_until(lambda: used(nodes, "a") == used(nodes, "b") == 4 * MiB)


def test_senders_on_two_nodes_end_with_the_same_value_everywhere(nodes, workers, name):
    def send(numbers):
        return {broadcast(name, filled(number)): number for number in numbers}

    first, second = get([workers["a1"].run.remote(send, range(10)), workers["b1"].run.remote(send, range(10, 20))])
    assert len(first | second) == 20
    assert latest(nodes, "a", name) == latest(nodes, "b", name) == max((first | second).items())


def test_a_buffer_is_copied_too(nodes, name):
    buffer = ipcmem.connect().pool("host").copy_from(pattern(1))
    broadcast(name, {"buffer": buffer})
    buffer.numpy()[:] = 0
    assert all(holds(client_of(nodes, node).store[name]["buffer"], 1) for node in "ab")


def test_a_registered_pool_is_made_where_it_is_missing_and_a_small_one_says_so(nodes, name):
    ipcmem.connect().register_pool("models", kind="host", capacity=64 * MiB)
    broadcast(name, filled(1), pool="models")
    assert used(nodes, "b", "models") == MiB and client_of(nodes, "b").pool("models").capacity == 64 * MiB
    for node, capacity in (("a", 64 * MiB), ("b", 2 * MiB)):
        client_of(nodes, node).register_pool("uneven", kind="host", capacity=capacity)
    with pytest.raises(ipcmem.PoolExhausted, match=f"node {node_id(nodes, 'b')} cannot get .* capacity is 2 MiB"):
        broadcast(name, filled(2, 4 * MiB), pool="uneven")
    assert latest(nodes, "b", name)[1] == 1
    assert (broadcast(name, filled(3), pool="uneven"), 3) == latest(nodes, "b", name)


def test_bad_input_changes_nothing(nodes, name):
    version, client = broadcast(name, filled(1)), ipcmem.connect()
    for error, words, arguments, options in [
        (ValueError, "printable", ("", 1), {}),
        (ValueError, "timeout", (name, 1), {"timeout": -1}),
        (ipcmem.PoolNotFound, "no pool", (name, 1), {"pool": "missing"}),
        (TypeError, "cannot pickle", (name, threading.Lock()), {}),
        *(
            (TypeError, "belongs to one daemon", (name, [local]), {})
            for local in (client.queue(), client.topic(), client.pool("host"), client.store, client)
        ),
    ]:
        with pytest.raises(error, match=words):
            broadcast(*arguments, **options)
    assert latest(nodes, "a", name) == latest(nodes, "b", name) == (version, 1)


def test_a_broadcast_that_times_out_names_the_node_and_goes_on(nodes, name):
    old = broadcast(name, filled(1))
    with Wire(nodes, "b", held=True) as wire:
        with pytest.raises(TimeoutError, match=f"version {old + 1} .*{node_id(nodes, 'b')}"):
            broadcast(name, filled(2, LARGE), timeout=5)
        wire.await_middle()
        assert latest(nodes, "b", name) == (old, 1)
    wait_until(lambda: latest(nodes, "b", name) == (old + 1, 2))


def test_it_arrives_although_its_sender_dies(nodes, actor_on, name):
    sender = actor_on("a")
    pid = run(sender, os.getpid)
    with Wire(nodes, "b", held=True) as wire:
        sender.run.remote(lambda: broadcast(name, filled(1, LARGE)))
        wire.await_middle()
        kill_process(pid)
    assert latest(nodes, "b", name) == latest(nodes, "a", name)


@pytest.mark.parametrize("victim", ["a", "b", "coordinator"])
def test_it_arrives_once_although_one_of_our_actors_dies(nodes, name, victim):
    version = broadcast(name, filled(1))
    actor = coordinator if victim == "coordinator" else _agent.agent_of(node_id(nodes, victim))
    pid = inside(actor, lambda _: os.getpid())
    with ThreadPoolExecutor(1) as thread:
        with Wire(nodes, "b", held=True) as wire:
            sent = thread.submit(broadcast, name, filled(2, LARGE), timeout=PATIENCE)
            wire.await_middle()
            kill_process(pid)
        assert sent.result() == version + 1
    assert latest(nodes, "a", name) == latest(nodes, "b", name) == (version + 1, 2)


def test_a_transfer_that_is_repeated_late_does_not_put_an_old_version_back(nodes, workers, name):
    with ThreadPoolExecutor(1) as thread:
        with Wire(nodes, "b", held=True) as wire:
            sent = thread.submit(broadcast, name, filled(1, LARGE), timeout=PATIENCE)
            wire.await_middle()
            version = run(workers["b1"], lambda: broadcast(name, filled(2)))
            kill_process(in_agent(nodes, "b", os.getpid))
        assert sent.result() == version - 1
    wait_until(lambda: inside(coordinator, lambda self: not self._jobs))
    assert latest(nodes, "a", name) == latest(nodes, "b", name) == (version, 2)


def test_a_version_does_not_fail_with_the_error_of_the_one_before(nodes, name):
    with ThreadPoolExecutor(2) as thread:
        with Wire(nodes, "b", held=True) as wire:
            first = thread.submit(broadcast, name, filled(1, LARGE), timeout=PATIENCE)
            wire.await_middle()
            second = thread.submit(broadcast, name, filled(2), timeout=PATIENCE)
            wait_until(lambda: latest(nodes, "a", name)[1] == 2)
            in_agent(nodes, "b", _refuse_once)
        with contextlib.suppress(ipcmem.PoolExhausted):
            first.result()
    assert (second.result(), 2) == latest(nodes, "b", name)


def _refuse_once():
    finish = crossing.Arrival.finish

    def refuse(_arrival):
        crossing.Arrival.finish = finish
        raise ipcmem.PoolExhausted("no room for the message")

    crossing.Arrival.finish = refuse


def test_a_daemon_that_takes_anothers_place_gets_the_latest_and_live_results(nodes, workers, name):
    version, result = broadcast(name, filled(1)), workers["a1"].make.remote(lambda: torch.ones(MiB))
    assert run(workers["b1"], len, result) == MiB
    old = client_of(nodes, "b")
    kill_process(status_of(old.address).pid)
    wait_until(lambda: old._session.dead)
    assert latest(nodes, "b", name) == (version, 1)
    assert run(workers["b1"], lambda tensor: int(tensor.sum()), result) == MiB


def test_a_node_joins_dies_half_way_and_returns(nodes, name):
    """It also shows that a node may delete its copy, and that a newcomer is then served by another."""
    version = broadcast(name, filled(1))
    del client_of(nodes, "a").store[name]
    ray.kill(coordinator.handle(), no_restart=False)
    nodes.add("c")
    assert latest(nodes, "c", name) == (version, 1) and name not in client_of(nodes, "a").store
    with ThreadPoolExecutor(1) as thread, Wire(nodes, "c", held=True) as wire:
        sent = thread.submit(broadcast, name, filled(2, LARGE), timeout=PATIENCE)
        wire.await_middle()
        nodes.kill("c")
        assert sent.result() == version + 1
    wait_until(lambda: used(nodes, "c") == MiB)
    assert latest(nodes, "b", name) == (version + 1, 2) and latest(nodes, "c", name) == (version, 1)
    nodes.add("c")
    wait_until(lambda: latest(nodes, "c", name) == (version + 1, 2))
    del client_of(nodes, "c").store[name]
    wait_until(lambda: not used(nodes, "c"))


def test_a_driver_with_a_daemon_of_its_own_takes_part(nodes, workers, name, own_daemon, monkeypatch):
    monkeypatch.setenv("IPCMEM_ADDRESS", own_daemon.address)
    version = broadcast(name, filled(1))
    assert latest(nodes, "a", name) == latest(nodes, "b", name) == (version, number_in(ipcmem.connect().store[name]))
    result = get(workers["a1"].make.remote(lambda: torch.arange(MiB)))
    assert ipcmem.connect().pool("host").stats().used > result.nbytes and torch.equal(result, torch.arange(MiB))


def test_a_retired_agent_stays_away_until_the_next_broadcast(nodes, name):
    broadcast(name, filled(1))
    inside(_agent.agent_of(node_id(nodes, "b")), _retire_soon)
    wait_until(lambda: not [each for each in ray.util.list_named_actors(True) if node_id(nodes, "b") in each["name"]])
    assert inside(coordinator, lambda self: all(self._nodes.values()) and not self._jobs)
    assert (broadcast(name, filled(2)), 2) == latest(nodes, "b", name)


def test_the_manuals_blocks_print_what_their_comments_say(nodes, tmp_path):
    """Each is a job of its own, which finds the actors that this one has started."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.DOTALL)
    assert len(blocks) == 2
    for code in blocks:
        lines = [line for line in python(code).stdout.splitlines() if "(raylet)" not in line]
        assert lines == re.findall(r"print\(.*\)  # (.*)", code)


def test_the_trainer_program(nodes):
    wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 2)
    lines = support.run(
        sys.executable, ROOT / "client/ray_weights.py", "--workers", 1, "--updates", 5
    ).stdout.splitlines()
    assert "10 of 10 answers equal the trainer's, from 2 workers on 2 nodes" in lines
    assert lines.count("1 copy of the weights in a node's pool") == 2


def _retire_soon(agent):
    _agent.IDLE_SECONDS, agent._has_company = 0.2, lambda: False
