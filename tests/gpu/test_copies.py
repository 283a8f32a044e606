"""Private GPU arrays: copied in order, with no CPU waiting."""

import threading
import time
import tracemalloc
import types

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ipcmem
from tests.gpu import kernels
from tests.support import ROOT, KiB, MiB, finish, kill, linger, python, receive, wait_until

pytestmark = pytest.mark.gpu
SHAPES = {
    "one": lambda x: [x],
    "many": lambda x: [row[:-16] for row in x],
    "strided": lambda x: [x[:, ::2]],
}


@pytest.fixture(params=["share", "queue", "topic", "store"])
def sender(request, client):
    """Sends an object, and returns the function that receives it."""

    def send(obj, pool=None):
        if request.param == "share":
            return client.share(obj, pool=pool).load
        if request.param == "store":
            client.store.put("value", obj, pool=pool)
            return lambda: client.store.pop("value")
        if request.param == "queue":
            (queue := client.queue(pool=pool)).put(obj)
            return queue.get
        subscription = (topic := client.topic(pool=pool)).subscribe()
        topic.publish(obj)
        return subscription.get

    return send


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("pool", [None, "pinned", "host"])
def test_the_copy_sees_all_earlier_work_and_no_later_and_nobody_waits(sender, torch, shape, pool):
    x, before, after = torch.zeros(300, 1024, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    kernels.sleep(0)
    x.fill_(0)  # the first launch of any kernel waits for the GPU
    sender(SHAPES[shape](x), pool)()
    with torch.cuda.stream(before):
        kernels.sleep(1)
        x.fill_(1)
    receiver = sender(SHAPES[shape](x), pool)
    assert not before.query()
    with torch.cuda.stream(after):
        x.fill_(2)
    got = receiver()
    assert all(part.is_cuda == (pool is None) for part in got) and (torch.cat(got) == 1).all()


def first_put_of_a_process(client):
    import torch

    queue, x = client.queue(), torch.zeros(2, 1024, device="cuda")
    kernels.sleep(0)
    x.fill_(0)
    kernels.sleep(2)
    x.fill_(1)
    queue.put([x[0, :500], x[1, :500]])
    assert not torch.cuda.current_stream().query()
    assert (torch.cat(queue.get()) == 1).all()


def test_the_first_put_of_a_process_does_not_wait_either(client, device, children, torch):
    finish(children.start(first_put_of_a_process, client))


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_the_source_may_be_dropped_and_its_memory_given_back_at_once(client, torch, cupy, library):
    queue = client.queue()
    make = (
        (lambda: torch.full((8 * MiB,), 7.0, device="cuda")) if library == "torch" else lambda: cupy.full(8 * MiB, 7.0)
    )
    source = make()
    kernels.sleep(0.25)
    queue.put(source)
    del source
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()
    make()[:] = 0
    assert (queue.get() == 7).all()


def test_the_source_is_let_go_without_another_call(client, torch):
    queue, before = client.queue(), torch.cuda.memory_allocated()
    queue.put(torch.ones(MiB, device="cuda"))
    wait_until(lambda: torch.cuda.memory_allocated() <= before)


def test_the_block_of_a_discarded_item_is_not_reused_before_its_copy_has_run(client, make_gpu_pool, torch):
    pool, x = make_gpu_pool(capacity=MiB), torch.ones(MiB, dtype=torch.uint8, device="cuda")
    client.share(x, pool=pool).load()
    ipcmem.synchronize()
    kernels.sleep(1)
    client.share(x, pool=pool)
    assert pool.stats().used == MiB or torch.cuda.current_stream().query()
    assert not pool.zeros(MiB, timeout=60).copy_to_host().any()


def test_many_arrays_cost_one_fence_at_each_end(client, device, torch):
    queue, sent = client.queue(), {n: torch.full((16 * KiB,), n, device="cuda") for n in range(200)}
    queue.put(sent)
    queue.get()
    ipcmem.synchronize()
    fencer, watcher = client._session.fencer, client._session.watcher
    before, watched = fencer.issued, watcher.issued
    queue.put(sent)
    assert fencer.issued == before + 1
    got = queue.get()
    assert all(torch.equal(got[n], sent[n]) for n in sent)
    kept = got[7]
    del got
    wait_until(lambda: device.stats().buffers == 1)
    assert watcher.issued <= watched + 3 and (kept == 7).all()  # the background thread may issue one in mid-drop


def test_dropped_arrays_of_a_large_item_are_not_reused_under_a_kernel(client, device, torch):
    queue = client.queue()
    queue.put([torch.ones(16 * KiB, device="cuda") for _ in range(10)])
    got = queue.get()
    kernels.sleep(0)
    ipcmem.synchronize()
    kernels.sleep(1)
    del got
    time.sleep(0.05)
    assert device.stats().buffers == 10 or torch.cuda.current_stream().query()


cuts = st.builds(
    slice, st.none() | st.integers(0, 9), st.none() | st.integers(0, 40), st.sampled_from([1, 1, 2, 5, -1])
)
layouts = st.tuples(
    st.sampled_from(["u1", "i2", "f4", "f8", "c16"]), st.permutations(range(4)), st.tuples(cuts, cuts, cuts, cuts)
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=120)
@given(st.lists(layouts, min_size=1, max_size=4))
def test_any_layout_arrives_with_its_elements(client, device, cupy, layouts):
    values = np.random.default_rng(0).integers(0, 250, (3, 11, 16, 37))
    expected = [values.astype(dtype).transpose(order)[cut] for dtype, order, cut in layouts]
    sent = [cupy.asarray(values.astype(dtype)).transpose(order)[cut] for dtype, order, cut in layouts]
    for array, got, wanted in zip(sent, client.share(sent).load(), expected, strict=True):
        assert np.array_equal(got.get(), wanted)
        assert np.array_equal(device.copy_from(array).copy_to_host(), wanted)
        assert np.array_equal(client.pool("host").copy_from(array).numpy(), wanted)


def test_ranges_of_any_size_and_alignment_arrive_whole(client, torch):
    source = torch.randint(0, 256, (40 * MiB,), dtype=torch.uint8, device="cuda")
    sent = [source[n * 40_001 :][: 1 + n * 97] for n in range(400)] + [source[20 * MiB : -3]]
    assert all(torch.equal(a, b) for a, b in zip(sent, client.share(sent).load(), strict=True))


def test_strided_and_channels_last_tensors_keep_their_format_and_take_no_more(carry, device, torch):
    x = torch.rand(8, 64, 56, 56, device="cuda").contiguous(memory_format=torch.channels_last)
    for sent in (x, x[:, :32], x[2:4], x[:, :, ::2, 5:9]):
        got = carry(sent)
        assert torch.equal(got, sent) and got.is_contiguous(memory_format=torch.channels_last)
        assert ipcmem.buffer_of(got)._reference.place[3] <= 1.125 * sent.nbytes
    conjugated = torch.randn(3000, dtype=torch.complex64, device="cuda").conj()
    assert torch.equal(carry(conjugated), conjugated) and carry(x[:0]).shape == x[:0].shape


def test_a_strided_buffer_is_gathered_on_the_gpu(device, torch):
    buffer = device.empty((4096, 4096), "float32")
    buffer.torch().copy_(torch.arange(4096.0))
    tracemalloc.start()
    try:
        column, on_host = device.copy_from(buffer[:, 5:9]), buffer[::-1, 7].copy_to_host()
        assert tracemalloc.get_traced_memory()[1] < 8 * MiB
    finally:
        tracemalloc.stop()
    assert (column.copy_to_host() == [5, 6, 7, 8]).all() and (on_host == 7).all()


def test_host_sources_are_copied_by_the_time_put_returns(client, torch):
    queue, sent = client.queue(pool="cuda:0"), [torch.ones(MiB).pin_memory(), torch.ones(9), torch.ones(99, 99)[:, 3]]
    queue.put(sent)
    for tensor in sent:
        tensor.zero_()
    assert all(tensor.is_cuda and (tensor == 1).all() for tensor in queue.get())


def test_a_graph_capture_survives_a_put_on_any_thread(client, torch):
    queue, x = client.queue(), torch.ones(100, 100, device="cuda")
    total, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    queue.put(x[:, ::2])
    queue.get()
    with torch.cuda.graph(graph):
        total += 1
        (thread := threading.Thread(target=queue.put, args=([x.data[:50], x.data[60:, ::2]],))).start()
        thread.join()
        with pytest.raises(RuntimeError, match="capturing a graph"):
            queue.put(x)
        total += 1
    graph.replay()
    assert total.tolist() == [2] * 4 and all((part == 1).all() for part in queue.get_nowait()) and queue.empty()


def store_behind_a_kernel(pipe, store, seconds):
    import torch

    x = torch.full((1000,), 2, device="cuda")
    kernels.sleep(seconds)
    pipe.send(store.put("v", x))
    if seconds > 1:
        linger()


def test_a_stored_value_whose_copy_never_runs_gives_way_to_the_old_one(client, children, torch):
    client.store["v"] = torch.ones(1000, device="cuda")
    doomed, pipe = children.talk(store_behind_a_kernel, client.store, 5)
    receive(pipe)
    kill(doomed)
    assert (client.store["v"] == 1).all()
    writer, pipe = children.talk(store_behind_a_kernel, client.store, 0.5)
    receive(pipe)
    assert (client.store.pop("v") == 2).all()
    finish(writer)


def test_weights_that_are_replaced_often_fit_twice_their_size(client, torch):
    pool, state = (
        client.register_pool("w", capacity=64 * MiB),
        {n: torch.rand(MiB // 4, device="cuda") for n in range(32)},
    )
    for version in range(20):
        kernels.sleep(0.01)
        state[0].fill_(version)
        client.store.put("w", state, pool=pool)
    assert client.store.pop("w")[0][0] == 19


def test_an_array_interface_without_a_stream_is_copied_after_all_earlier_work(device, torch):
    x = torch.zeros(1000, device="cuda")
    foreign = types.SimpleNamespace(__cuda_array_interface__={**x.__cuda_array_interface__, "stream": None})
    device.copy_from(foreign)
    x.fill_(0)
    kernels.sleep(0.25)
    x.fill_(1)
    assert (device.copy_from(foreign).copy_to_host() == 1).all()


every_allocator = pytest.mark.parametrize(
    "allocator", ["expandable_segments:False", "expandable_segments:True", "backend:cudaMallocAsync"]
)


@every_allocator
def test_a_tensor_whose_memory_torch_did_not_allocate_is_copied(client, allocator):
    pytest.importorskip("cupy")
    code = """
import sys, cupy, torch, ipcmem
cupy.cuda.set_allocator(cupy.cuda.malloc_async)
queue = ipcmem.connect(sys.argv[1]).queue()
foreign = torch.from_dlpack(cupy.empty(1000, "float32")).fill_(7)
queue.put(foreign)
foreign.fill_(8)
assert (queue.get() == 7).all()
"""
    python(code, client.address, env={"PYTORCH_CUDA_ALLOC_CONF": allocator})


@every_allocator
def test_a_source_whose_storage_is_freed_under_it_is_still_copied(client, allocator):
    code = """
import sys, torch, ipcmem
from tests.gpu import kernels
queue, side = ipcmem.connect(sys.argv[1]).queue(), torch.cuda.Stream()
for seconds in (0, 0.5):
    x = torch.full((16 << 20,), 7.0, device="cuda")
    with torch.cuda.stream(side):
        kernels.sleep(seconds)
    queue.put(x)
    x.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    assert (queue.get() == 7).all()
"""
    python(code, client.address, env={"PYTORCH_CUDA_ALLOC_CONF": allocator}, cwd=ROOT)
