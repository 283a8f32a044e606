"""CUDA tensors on real Ray. Its two nodes have the same GPU. test_ray.py runs these in a network namespace."""

import os

import pytest
import ray
import torch
from ray.exceptions import RayError

import ipcmem
import ipcmem.torch
from ipcmem.ray import broadcast
from tests.gpu import kernels
from tests.ray.ray_support import Wire, client_of, get, kill_process, run, used
from tests.support import MiB, wait_until

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def workers(actor_on):
    hidden = {"runtime_env": {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}}
    found = {name: actor_on(name[0], num_gpus=0.1) for name in ("a1", "a2", "b1", "b2")}
    return found | {"a without": actor_on("a", **hidden), "b without": actor_on("b", **hidden)}


def slowly(value, size=MiB, seconds=0.5):
    """The tensor gets its value long after this has returned, and on a side stream."""
    tensor = torch.zeros(size // 4, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        kernels.sleep(seconds)
        return tensor.fill_(value)


def facts(tensor):
    return tensor.device.type, tensor.min().item(), tensor.max().item()


def mixed():
    base = torch.arange(1 << 16, device="cuda").reshape(256, 256)
    many = {number: torch.full((1000,), number, device="cuda", dtype=torch.bfloat16) for number in range(200)}
    return {"base": base, "row": base[3], "columns": (base + 1)[:, ::2], "host": torch.arange(5000), **many}


def differences(found):
    return [key for key, value in mixed().items() if found[key].device != value.device or not found[key].equal(value)]


def test_the_daemon_finds_a_gpu_that_its_starter_could_not_see(nodes, workers):
    run(workers["b without"], lambda: ipcmem.connect().address)
    assert run(workers["b2"], facts, workers["b1"].make.remote(slowly, 1)) == ("cuda", 1, 1)


@pytest.mark.parametrize("receiver", ["a2", "b1"])
def test_a_receiver_waits_for_the_senders_kernels(nodes, workers, receiver):
    assert run(workers[receiver], differences, workers["a1"].make.remote(mixed)) == []
    assert run(workers[receiver], facts, workers["a1"].make.remote(slowly, 2, 80 * MiB)) == ("cuda", 2, 2)


def test_a_result_crosses_once_and_each_receivers_writes_are_its_own(nodes, workers):
    wire, result = Wire(nodes, "b"), workers["a1"].make.remote(slowly, 3)
    for name in ("a1", "a2", "a2", "b1", "b2"):
        assert run(workers[name], lambda tensor: facts(tensor.add_(1)), result) == ("cuda", 4, 4)
    wait_until(lambda: used(nodes, "a", "cuda:0") == used(nodes, "b", "cuda:0") == sum(wire.chunks()) == MiB)


def test_a_receiver_that_sees_no_gpu_gets_host_tensors(nodes, workers):
    result = workers["a1"].make.remote(slowly, 4)
    assert run(workers["a without"], facts, result) == run(workers["b without"], facts, result) == ("cpu", 4, 4)
    wire = Wire(nodes, "b")
    assert run(workers["b1"], facts, result) == ("cuda", 4, 4) and wire.chunks() == [MiB]


def test_a_sender_that_is_killed_under_its_kernel_fails_its_receivers(nodes, workers, actor_on):
    sender = actor_on("a", num_gpus=0.1)
    pid = run(sender, os.getpid)
    run(sender, facts, sender.make.remote(slowly, 0, MiB, 0))
    result = sender.make.remote(slowly, 5, MiB, 3)
    checks = [workers[name].run.remote(facts, result) for name in ("a2", "b1")]
    ray.wait([result])
    kill_process(pid)
    for check in checks:
        with pytest.raises(RayError, match="cannot be received"):
            get(check)


@pytest.mark.parametrize(("pool", "device"), [(None, "cuda"), ("pinned", "cpu"), ("host", "cpu")])
def test_a_broadcast_from_a_gpu_arrives_in_the_same_kind_of_pool(nodes, workers, pool, device):
    run(workers["a1"], lambda: broadcast("weights", slowly(6, 80 * MiB), pool=pool))
    for name in ("a2", "b1"):
        assert run(workers[name], lambda: facts(ipcmem.connect().store["weights"])) == (device, 6, 6)
        wait_until(lambda name=name: used(nodes, name[0], pool or "cuda:0") == 80 * MiB)


def test_200_updates_of_a_module_leave_the_gpus_memory_flat(nodes, workers):
    def update(number):
        layer = torch.nn.Linear(1024, 1024, bias=False, device="cuda").requires_grad_(False)
        layer.weight.fill_(number)
        broadcast("layer", layer)

    def infer():
        return facts(ipcmem.torch.load_module(ipcmem.connect(), "layer")(torch.ones(1024, device="cuda")))

    for number in range(200):
        run(workers["a1"], update, number)
        assert get([workers[name].run.remote(infer) for name in ("a2", "b1")]) == [("cuda", *[1024 * number] * 2)] * 2
        assert all(client_of(nodes, node).pool("cuda:0").stats().buffers <= 3 for node in "ab")
    wait_until(lambda: used(nodes, "a", "cuda:0") == used(nodes, "b", "cuda:0") == 4 * MiB)


def test_a_node_without_a_gpu_holds_a_broadcast_on_the_host_and_can_pass_it_on(nodes, workers):
    runtime = nodes.address("c").removeprefix("ipc://").rsplit("/", 2)[0]
    nodes.add("c", num_gpus=0, env_vars={"IPCMEM_TMPDIR": runtime, "CUDA_VISIBLE_DEVICES": ""})
    run(workers["a1"], lambda: broadcast("weights", slowly(7)))
    assert facts(client_of(nodes, "c").store["weights"]) == ("cpu", 7, 7)
    for node in "ab":
        del client_of(nodes, node).store["weights"]
    nodes.add("d")
    assert facts(client_of(nodes, "d").store.wait("weights", 60)) == ("cuda", 7, 7)
