"""Actors' results on real Ray. test_ray.py runs these in a network namespace."""

import os
import sys

import pytest
import ray
import torch
from ray.exceptions import GetTimeoutError, RayError

import ipcmem
from tests.ray.ray_support import Wire, client_of, get, in_agent, kill_process, run, used
from tests.support import KiB, MiB, is_running, status_of, wait_until

LARGE = 80 * MiB  # more chunks than are in flight at once


def numbers(seed, size=MiB):
    return torch.arange(seed, seed + size // 8)


def is_right(tensor, seed, size=MiB):
    return torch.equal(tensor.cpu(), numbers(seed, size))


def place_of(tensor):
    """The daemon, and the block."""
    reference = ipcmem.buffer_of(tensor)._reference
    return reference.session.identity, reference.name


def zoo():
    base = torch.arange(1 << 16, dtype=torch.float32).reshape(256, 256)
    return {
        "plain": base,
        "row": base[7],
        "columns": torch.arange(1 << 16).reshape(256, 256)[:, ::3],
        "expanded": torch.arange(3000).expand(4, 3000),
        "small": torch.tensor([1, 2, 3]),
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 5),
        "bfloat16": base.bfloat16(),
        "conjugate": torch.complex(base, base).conj(),
        "parameter": torch.nn.Parameter(base + 1),
        "sparse": torch.eye(300).to_sparse(),
    }


def differences(result):
    (name, found), expected = result, zoo()
    wrong = [key for key, value in expected.items() if not torch.equal(found[key].to_dense(), value.to_dense())]
    wrong += [key for key, value in expected.items() if type(found[key]) is not type(value)]
    is_a_view = found["row"].data_ptr() == found["plain"][7].data_ptr()
    return name, wrong, is_a_view


def test_a_daemon_starts_by_itself_and_outlives_the_worker_that_started_it(nodes, actor_on):
    nodes.add("c")
    first = actor_on("c", runtime_env={"env_vars": {"CUDA_VISIBLE_DEVICES": "7"}})
    run(first, lambda: ipcmem.connect().store.put("kept", 1))
    daemon, worker = status_of(nodes.address("c")).pid, run(first, os.getpid)
    ray.kill(first)
    wait_until(lambda: not is_running(worker))
    reader = ray.remote(lambda: ipcmem.connect().store.pop("kept")).options(resources={"c": 1})
    assert get(reader.remote()) == 1 and status_of(nodes.address("c")).pid == daemon
    with open(f"/proc/{daemon}/environ", "rb") as environment:
        assert b"CUDA_VISIBLE_DEVICES" not in environment.read()


@pytest.mark.parametrize("receiver", ["a2", "b1"])
def test_every_kind_of_tensor_arrives_as_it_was(nodes, workers, receiver):
    result = workers["a1"].make.remote(lambda: ("name", zoo()))
    assert run(workers[receiver], differences, result) == differences(get(result)) == ("name", [], True)


@pytest.mark.parametrize("value", [None, {"no": "tensors"}, [torch.tensor([7])]])
def test_a_result_needs_no_block(nodes, workers, value):
    assert run(workers["b1"], repr, workers["a1"].make.remote(lambda: value)) == repr(value)


@pytest.mark.parametrize("size", [KiB, MiB, 8 * MiB])
def test_each_receivers_writes_are_its_own(nodes, workers, size):
    result = workers["a1"].make.remote(numbers, 1, size)
    for name in ("a2", "a2", "a1", "a1", "b1", "b2"):
        assert run(workers[name], lambda tensor: is_right(tensor.add_(1), 2, size), result)
    assert is_right(get(result), 1, size) and used(nodes, "a") <= size


def test_a_tensor_from_a_pool_is_not_copied_even_when_it_is_passed_on(nodes, workers):
    def make():
        tensor = ipcmem.connect().pool("host").copy_from(numbers(3)).torch()
        return tensor, place_of(tensor)

    passed_on = workers["a2"].make.remote(lambda result: result, workers["a1"].make.remote(make))
    tensor, place = get(passed_on)
    assert place_of(tensor) == place and is_right(tensor, 3)


def test_a_private_tensor_arrives_as_it_was_when_it_was_returned(nodes, workers):
    def make():
        sys.weights = numbers(4)
        return sys.weights

    result = workers["a1"].make.remote(make)
    run(workers["a1"], lambda: vars(sys).pop("weights").zero_().numel())
    assert all(run(workers[name], is_right, result, 4) for name in ("a1", "a2", "b1"))
    own = ray.put(mine := numbers(4), _tensor_transport="ipcmem")
    assert not mine.zero_().any() and is_right(get(own), 4)


def test_another_node_gets_one_transfer_for_all_its_receivers(nodes, workers):
    wire, result = Wire(nodes, "b"), workers["a1"].make.remote(numbers, 5, 256 * MiB)  # more than the object store
    assert get([workers[name].run.remote(len, result) for name in ("b1", "b2", "b1")]) == [32 * MiB] * 3
    assert run(workers["b2"], is_right, result, 5, 256 * MiB)
    assert sum(wire.chunks()) == used(nodes, "b") == 256 * MiB
    assert not in_agent(nodes, "b", lambda: "torch" in sys.modules)


def test_a_view_of_a_large_buffer_crosses_alone(nodes, workers):
    wire = Wire(nodes, "b")
    result = workers["a1"].make.remote(
        lambda: ipcmem.connect().pool("host").copy_from(numbers(0, LARGE)).torch()[64:][: MiB // 8]
    )
    assert run(workers["b1"], is_right, result, 64) and sum(wire.chunks()) == MiB


def test_a_result_is_freed_with_its_reference_and_a_receiver_keeps_what_it_has(nodes, workers):
    result = workers["a1"].make.remote(lambda: [numbers(6, 4 * MiB), numbers(7, 4 * MiB)])
    get([workers[name].keep.remote("pair", result) for name in ("a2", "b1")])
    del result
    for name in ("a2", "b1"):
        second = workers[name].take.remote("pair", lambda pair: vars(sys).update(first=pair[0]))
        get(second)
        wait_until(lambda name=name: used(nodes, name[0]) == 4 * MiB)
        assert run(workers[name], lambda: is_right(vars(sys).pop("first"), 6, 4 * MiB))


def test_the_driver_can_put_and_get_into_tensors_of_its_own(nodes, workers):
    assert run(workers["b1"], is_right, ray.put(numbers(8), _tensor_transport="ipcmem"), 8)
    result, target = workers["b1"].make.remote(numbers, 9), torch.zeros(MiB // 8, dtype=torch.int64)
    ray.experimental.set_target_for_ref(result, [target])
    assert get(result) is target and is_right(target, 9)


def test_200_results_leave_memory_flat(nodes, workers):
    reserved = []
    for number in range(200):
        result = workers["a1"].make.remote(numbers, number)
        assert all(get([workers[name].run.remote(is_right, result, number) for name in ("a2", "b1")]))
        del result
        wait_until(lambda: not used(nodes, "a") and not used(nodes, "b"))
        reserved.append([client_of(nodes, name).pool("host").stats().reserved for name in "ab"])
    assert all(last <= early for last, early in zip(reserved[-1], reserved[5], strict=True))


def test_a_get_keeps_to_its_timeout(nodes, workers):
    result = workers["b1"].make.remote(numbers, 10, LARGE)
    ray.wait([result])
    with Wire(nodes, "a", held=True), pytest.raises(GetTimeoutError):
        ray.get(result, timeout=0.3)
    assert is_right(get(result), 10, LARGE)


def test_a_tensor_that_cannot_be_shared_fails_its_receivers_and_not_its_sender(nodes, workers):
    def make():
        hollow = numbers(0)
        hollow.untyped_storage().resize_(0)
        return ipcmem.connect().pool("host").zeros(MiB).torch(), hollow

    result = workers["a1"].make.remote(make)
    with pytest.raises(RayError, match="storage has only 0 bytes"):
        run(workers["b1"], len, result)
    assert run(workers["a1"], lambda: "alive") == "alive"


def test_a_sender_that_dies_takes_its_results_along(nodes, workers, actor_on):
    sender = actor_on("a")
    arrived, on_its_way = sender.make.remote(numbers, 11), sender.make.remote(numbers, 12, LARGE)
    get(workers["b2"].keep.remote("arrived", arrived))
    with Wire(nodes, "b", held=True) as wire:
        checked = workers["b1"].run.remote(is_right, on_its_way, 12, LARGE)
        wire.await_middle()
        kill_process(run(sender, os.getpid))
        wait_until(lambda: not used(nodes, "a"))
        overwritten = client_of(nodes, "a").pool("host").zeros(LARGE)
    with pytest.raises(RayError, match="gone"):
        get(checked)
    for receive in (lambda: run(workers["a2"], len, arrived), lambda: get(arrived)):
        with pytest.raises(RayError, match="gone"):
            receive()
    assert get(workers["b2"].take.remote("arrived", lambda tensor: is_right(tensor, 11)))
    del overwritten
    wait_until(lambda: not used(nodes, "b"))


def test_a_receiver_that_dies_harms_neither_the_sender_nor_other_receivers(nodes, workers, actor_on):
    receiver, result = actor_on("b"), workers["a1"].make.remote(numbers, 13, LARGE)
    pid = run(receiver, os.getpid)
    with Wire(nodes, "b", held=True) as wire:
        doomed, other = (actor.run.remote(is_right, result, 13, LARGE) for actor in (receiver, workers["b1"]))
        wire.await_middle()
        kill_process(pid)
        with pytest.raises(RayError):
            get(doomed)
    assert get(other) and run(workers["a2"], is_right, result, 13, LARGE)


@pytest.mark.parametrize("side", ["a", "b"])
def test_a_transfer_survives_the_death_of_an_agent(nodes, workers, side):
    result = workers["a1"].make.remote(numbers, 14, LARGE)
    with Wire(nodes, "b", held=True) as wire:
        checked = workers["b1"].run.remote(is_right, result, 14, LARGE)
        wire.await_middle()
        kill_process(in_agent(nodes, side, os.getpid))
    assert get(checked)


def test_a_node_that_dies_fails_the_transfers_from_it_and_to_it(nodes, workers, actor_on):
    nodes.add("c")
    doomed = actor_on("c")
    outgoing, incoming = doomed.make.remote(numbers, 15, LARGE), workers["a1"].make.remote(numbers, 16, LARGE)
    with Wire(nodes, "b", held=True) as to_b, Wire(nodes, "c", held=True) as to_c:
        checks = workers["b1"].run.remote(len, outgoing), doomed.run.remote(len, incoming)
        to_b.await_middle()
        to_c.await_middle()
        nodes.kill("c")
    for check in checks:
        with pytest.raises(RayError):
            get(check)
    assert run(workers["b1"], is_right, incoming, 16, LARGE)
    wait_until(lambda: not used(nodes, "c"))


def test_a_task_that_fails_for_one_argument_does_not_keep_the_others(nodes, workers):
    def hollow():
        (tensor := numbers(0)).untyped_storage().resize_(0)
        return tensor

    sender = workers["a1"]
    with pytest.raises(RayError, match="storage has only 0 bytes"):
        run(
            workers["b1"],
            print,
            sender.make.remote(numbers, 1),
            sender.make.remote(hollow),
            sender.make.remote(numbers, 2),
        )
    wait_until(lambda: not used(nodes, "b"))
