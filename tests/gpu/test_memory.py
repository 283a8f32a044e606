"""What is particular to device and pinned memory."""

import gc
import os
import pickle
import sys

import numpy as np
import pytest

import ipcmem
from ipcmem.backing import memfd, virtual
from ipcmem.client.gpu import own_streams
from ipcmem.system import driver, mapped_files
from tests.gpu import kernels
from tests.support import (
    ROOT,
    GiB,
    KiB,
    MiB,
    churn,
    dumps,
    finish,
    holds,
    open_files,
    pattern,
    python,
    receive,
    registered,
    run,
    wait_until,
)

pytestmark = pytest.mark.gpu


def test_cupy_and_cuda_core_views_share_the_bytes_and_keep_them(gpu_pool, cupy):
    buffer = gpu_pool.zeros((32, 32), "int32")
    array, raw = buffer.cupy(), buffer.cuda_core()
    assert array.data.ptr == int(raw.handle) == buffer.ptr and raw.size == 4 * KiB
    array += 2
    assert (buffer.copy_to_host() == 2).all()
    buffer.cuda_core().close()
    del buffer
    churn(gpu_pool)
    assert int(array.sum()) == 2048
    del array
    ipcmem.synchronize()
    assert gpu_pool.stats().buffers == 1
    del raw
    wait_until(lambda: gpu_pool.stats().buffers == 0)


def test_copy_from_takes_gpu_arrays_of_any_layout(pool, torch, cupy):
    values = pattern(1, 6 * 8).reshape(6, 8).astype("float32")
    for array in (torch.from_numpy(values).cuda(), cupy.asarray(values)):
        for part in (lambda a: a, lambda a: a.T, lambda a: a[1:, ::3], lambda a: a[:0]):
            assert np.array_equal(pool.copy_from(part(array)).copy_to_host(), part(values))


@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_a_plain_cuda_core_program_imports_a_mempool_handle(client, kind):
    pool = client.register_pool("p", kind=kind, backing="mempool", capacity="64MiB")
    _, buffer = pool.empty(4 * KiB), pool.copy_from(pattern(2))
    with buffer.allocation_handle() as handle:
        facts = kind, handle.fd, handle.pool_uuid, handle.ipc_descriptor, handle.offset, handle.nbytes
        reader = ROOT / "client" / "plain_cuda_core.py"
        done = run(sys.executable, reader, "--read", input=pickle.dumps(facts), pass_fds=[handle.fd], text=False)
    assert done.stdout == pattern(2).tobytes()


def test_a_virtual_handle_maps_with_the_driver_alone(device):
    from ipcmem.backing import virtual

    _, buffer = device.empty(4 * KiB), device.copy_from(pattern(3))
    result = np.empty(4 * KiB, "uint8")
    with buffer.allocation_handle() as handle, driver.context(0):
        memory = driver.call("cuMemImportFromShareableHandle", handle.fd, virtual._posix_fd())
        address = int(driver.call("cuMemAddressReserve", handle.segment_size, 0, 0, 0))
        driver.call("cuMemMap", address, handle.segment_size, 0, memory, 0)
        driver.call("cuMemSetAccess", address, handle.segment_size, [virtual.access(0)], 1)
        driver.call("cuMemcpyDtoH", result.ctypes.data, address + handle.offset, handle.nbytes)
        driver.call("cuMemUnmap", address, handle.segment_size)
        driver.call("cuMemRelease", memory)
    assert np.array_equal(result, pattern(3))


def read_both_ends(pipe, buffer):
    tensor = buffer.torch()
    pipe.send((tensor[0].item(), tensor[-1].item()))


@pytest.mark.parametrize(
    ("kind", "backing", "gibibytes"),
    [("device", "virtual", n) for n in (4, 6, 16)]
    + [("device", "mempool", 4), ("pinned", "mempool", 4), ("pinned", "memfd", 6)],
)
def test_huge_buffers_travel(client, children, torch, kind, backing, gibibytes):
    pool = client.register_pool("huge", kind=kind, backing=backing, capacity="16GiB")
    buffer = pool.empty(gibibytes * GiB)
    buffer.torch()[0], buffer.torch()[-1] = 3, 4
    _, pipe = children.talk(read_both_ends, buffer)
    assert receive(pipe) == (3, 4)
    if backing == "mempool":
        with pytest.raises(ipcmem.PoolExhausted, match="over 4 GiB"):
            pool.empty(4 * GiB + 1)


def test_more_than_the_gpu_has_is_refused_at_the_call(client):
    pool = client.register_pool("huge", capacity="2TiB")
    with pytest.raises(ipcmem.PoolExhausted, match="out of memory"):
        pool.empty(1000 * GiB)
    assert holds(pool.copy_from(pattern(4)), 4)


LOOK = """
import pickle, sys, ipcmem
buffer = pickle.load(sys.stdin.buffer)
try:
    print(buffer.pool.name, buffer.copy_to_host().sum())
except ipcmem.CudaUnavailable as error:
    print(error)
"""


def test_a_receiver_finds_the_gpu_by_its_uuid_or_names_it(device):
    gpu, buffer = driver.uuid_of(0), device.copy_from(pattern(5))

    def look(visible):
        return python(LOOK, input=dumps(buffer), text=False, env={"CUDA_VISIBLE_DEVICES": visible}).stdout

    assert look(gpu).decode() == f"cuda:0 {pattern(5).sum()}\n"
    assert f"cannot reach {gpu} (CUDA_VISIBLE_DEVICES is '')" in look("").decode()


def test_a_gpu_that_is_not_there_is_named(client):
    with pytest.raises(ipcmem.CudaUnavailable, match="no cuda:99"):
        client.pool("cuda:99")
    with pytest.raises(ipcmem.CudaUnavailable, match="GPU-00000000"):
        client.register_pool("p", device="GPU-00000000-0000-0000-0000-000000000000")
    assert not registered(client)


def test_a_worker_without_a_gpu_fills_pinned_memory(client):
    code = """
import pickle, sys, ipcmem
buffer = ipcmem.connect(sys.argv[1]).pool("pinned").empty(1000)
buffer.numpy()[:] = 3
assert "libcuda" not in open("/proc/self/maps").read()
pickle.dump(ipcmem.connect(sys.argv[1]).share(buffer), sys.stdout.buffer)
"""
    buffer = pickle.loads(python(code, client.address, text=False, env={"CUDA_VISIBLE_DEVICES": ""}).stdout)
    result = client.pool("cuda:0").zeros(1000)
    kernels.copy_late(result, buffer, seconds=0)
    assert (result.copy_to_host() == 3).all()


def use_after_fork(pipe, inherited, pinned):
    messages = []
    for use in (inherited.copy_to_host, pipe.recv().copy_to_host):
        try:
            use()
        except ipcmem.CudaUnavailable as error:
            messages.append(str(error))
    pipe.send((messages, bool((pinned.numpy() == 4).all()), [link for link in open_files() if "/dev/nvidia" in link]))


def test_a_child_forked_after_cuda_began_is_told_to_use_spawn(client, device, children):
    buffer, pinned = device.zeros(10), client.pool("pinned").zeros(MiB)
    kernels.fill_late(pinned, 4, seconds=0.5)
    _, pipe = children.talk(use_after_fork, buffer, pinned, method="fork")
    pipe.send(buffer)
    messages, pinned_is_complete, gpu_descriptors = receive(pipe)
    assert len(messages) == 2 and all('"spawn"' in message for message in messages)
    assert pinned_is_complete and not gpu_descriptors


def fork_after_naming_a_stream(pool):
    pool.zeros(10, stream=kernels.side_stream())
    if not (pid := os.fork()):
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def test_a_forked_child_does_not_destroy_its_parents_stream(device, children):
    finish(children.start(fork_after_naming_a_stream, device))


@pytest.mark.parametrize("is_done", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(("kind", "is_used"), [("pinned", True), ("pinned", False), ("host", False)])
def test_ctrl_c_while_pinning_leaves_the_driver_in_step(client, device, torch, monkeypatch, kind, is_used, is_done):
    pin, addresses, pool = memfd.pin, [], client.register_pool("p", kind=kind)
    source = device.copy_from(pattern(1, MiB))  # which has pinned the fences' page

    def interrupted(address, *arguments):
        addresses.append(address)
        if is_done:
            pin(address, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(memfd, "pin", interrupted)
        client.share(torch.zeros(MiB, device="cuda"), pool=pool)
    gc.collect()
    if is_used:
        kernels.copy_late(target := pool.zeros(MiB), source, seconds=0.01)
        ipcmem.synchronize()
        assert holds(target, 1)
        del target
    wait_until(lambda: pool.trim() >= 0 and not pool.stats().reserved)
    with driver.context(0), pytest.raises(driver.CudaError, match="NOT_REGISTERED"):
        driver.call("cuMemHostUnregister", addresses[0])


@pytest.mark.parametrize("step", ["zeros", "copy_from"])
def test_ctrl_c_leaves_no_write_to_a_new_buffer_under_way(device, monkeypatch, step):
    from cuda.core import Stream

    call, other = driver.call, device.zeros(KiB)
    slow = kernels.fill_late(other, 1, seconds=0.5, stream=Stream.from_handle(own_streams.free(0)))

    def interrupt(*_):
        raise KeyboardInterrupt

    def interrupted(function, *arguments):
        result = call(function, *arguments)
        return interrupt() if function == "cuMemsetD8Async" else result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(driver, "call", interrupted)
        patch.setattr(mapped_files, "places_of", interrupt)
        device.zeros(KiB) if step == "zeros" else device.copy_from(np.zeros(256 * MiB, "uint8"))
    assert not kernels.is_busy(slow)


def test_a_program_that_ends_while_its_mempool_is_being_unmapped_exits_cleanly():
    code = """
import ipcmem
with ipcmem.Daemon() as daemon:
    client = ipcmem.connect(daemon.address)
    for number in range(12):
        client.register_pool(str(number), kind="pinned", backing="mempool", capacity="16MiB").zeros(1 << 20)
    ipcmem.synchronize()
"""
    assert "terminate" not in python(code).stderr


def test_the_default_backings_need_no_context_in_the_daemon():
    code = """
from ipcmem.system import driver
from ipcmem.backing import BACKINGS
for name, kind, device in (("virtual", "device", driver.devices()[0]), ("memfd", "pinned", None)):
    backing = BACKINGS[name](kind, device)
    backing.check()
    backing.default_capacity()
    backing.create(1 << 20).destroy()
print(driver.api().cuDevicePrimaryCtxGetState(0)[2])
"""
    assert python(code).stdout == "0\n"


def test_segments_are_made_capable_of_rdma_where_the_gpu_is():
    """The driver reports the flag only to the process that made the memory, so this one makes it as the daemon does."""
    handle = driver.call("cuMemCreate", 2 * MiB, virtual._properties(0), 0)
    properties = driver.call("cuMemGetAllocationPropertiesFromHandle", handle)
    driver.call("cuMemRelease", handle)
    assert properties.allocFlags.gpuDirectRDMACapable == driver.attribute("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED", 0)


def test_a_gpu_and_each_of_its_peers_can_reach_a_buffer(device):
    buffer, gpus = device.zeros(KiB), [0, *driver.peers_of(0)]
    flags = [driver.call("cuMemGetAccess", virtual.access(gpu).location, buffer.ptr) for gpu in gpus]
    assert len(set(gpus)) == len(gpus) and flags == [virtual.access(0).flags] * len(gpus)
