"""Promises 3 and 4, with real kernels."""

import ctypes
import os
import pickle
import threading
import time

import numpy as np
import pytest

import ipcmem
from tests.gpu import kernels
from tests.support import KiB, MiB, dumps, finish, is_running, kill, linger, pattern, receive, spawn, wait_until

pytestmark = pytest.mark.gpu
SIZE = 64 * KiB


def all_are(buffer, value):
    return bool((buffer.copy_to_host() == value).all())


def send_while_writing(queue, pool):
    buffer = pool.zeros(SIZE)
    kernels.fill_late(buffer, 7, seconds=1.5)
    queue.put(buffer)  # and exit at once


def test_the_receiver_sees_what_a_slow_side_stream_writes(gpu_pool, children):
    gpu_pool.zeros(SIZE).copy_to_host()
    queue = spawn.Queue()
    sender = children.start(send_while_writing, queue, gpu_pool)
    assert all_are(queue.get(timeout=60), 7)
    finish(sender)


def test_loading_and_forwarding_do_not_wait_but_looking_does(gpu_pool):
    buffer = gpu_pool.zeros(SIZE)
    stream = kernels.fill_late(buffer, 8, seconds=2)
    forwarded = pickle.loads(dumps(pickle.loads(dumps(buffer))))
    assert not forwarded.ready and kernels.is_busy(stream)
    assert all_are(forwarded, 8)


def test_a_dropped_block_is_not_reused_while_a_kernel_reads_it(make_gpu_pool, device):
    pool = make_gpu_pool(capacity=SIZE)
    result = device.zeros(SIZE)
    stream = kernels.copy_late(result, pool.copy_from(pattern(1, SIZE)), seconds=1)
    pool.zeros(SIZE)  # the only block: it must wait, though its timeout is 0
    assert not kernels.is_busy(stream)
    assert np.array_equal(result.copy_to_host(), pattern(1, SIZE))


def test_removing_a_pool_waits_for_a_dropped_block(client, gpu_pool):
    stream = kernels.fill_late(gpu_pool.zeros(SIZE), 1, seconds=0.2)
    client.remove_pool(gpu_pool)
    assert not kernels.is_busy(stream)


@pytest.mark.parametrize("backing", ["memfd", "mempool"])
def test_a_pinned_block_is_not_reused_during_an_asynchronous_copy(client, torch, backing):
    pool = client.register_pool("p", kind="pinned", backing=backing, capacity=MiB)
    target = torch.zeros(MiB, dtype=torch.uint8, device="cuda")
    source = pool.copy_from(pattern(2, MiB)).torch()
    assert source.is_pinned()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        kernels.sleep(1)
        target.copy_(source, non_blocking=True)
    del source
    assert not stream.query()
    pool.zeros(MiB)
    assert stream.query()
    assert np.array_equal(target.cpu().numpy(), pattern(2, MiB))


def test_thousands_of_drops_behind_a_slow_kernel_do_not_block(device):
    buffers = [device.empty(16) for _ in range(3000)]
    assert all(buffer.ptr for buffer in buffers)  # only a buffer whose address was asked for is fenced
    stream = kernels.fill_late(buffers[0], 1, seconds=3)
    buffers.clear()
    assert kernels.is_busy(stream) and device.stats().buffers >= 2800
    wait_until(lambda: device.stats().used == 0)


def drop_and_fall_silent(pipe, pool):
    kernels.fill_late(pool.zeros(SIZE), 1, seconds=0.3)
    pipe.send("dropped")
    linger()


def test_a_process_that_makes_no_more_calls_still_releases(device, children):
    _, pipe = children.talk(drop_and_fall_silent, device)
    receive(pipe)
    wait_until(lambda: device.stats().used == 0)


def scribble_and_send(pipe, pool, fork):
    kernels.side_stream()
    pool.zeros(SIZE)
    child = os.fork() if fork else None
    if child == 0:
        pipe.recv()
        os._exit(0)
    buffer = pool.zeros(SIZE)
    kernels.scribble(buffer, 9, seconds=5)
    pipe.send((buffer, child))
    linger()


@pytest.mark.parametrize("fork", [False, True])
def test_a_sender_killed_in_mid_kernel_gives_an_error_and_writes_no_more(make_gpu_pool, children, fork):
    pool = make_gpu_pool(capacity=SIZE)
    pool.zeros(SIZE).copy_to_host()
    ipcmem.synchronize()
    sender, pipe = children.talk(scribble_and_send, pool, fork)
    buffer, child = receive(pipe)
    time.sleep(0.1)  # lets the kernel start; the outcome is the same if it has not
    sender.kill()
    with pytest.raises(ipcmem.IncompleteBuffer):
        buffer.wait()
    del buffer
    reused = pool.zeros(SIZE, timeout=30)
    for _ in range(20):
        time.sleep(0.01)
        assert all_are(reused, 0)
    if fork:
        assert is_running(child)
        pipe.send("exit")


def fault_and_send(pipe, pool):
    buffer = pool.zeros(SIZE)
    kernels.fill_late(buffer, 1, seconds=0, stream=kernels.fault_late(seconds=0.3))
    pipe.send(buffer)
    pipe.recv()
    pipe.send(buffer)
    del buffer
    linger()


def test_a_faulting_kernel_gives_an_error_while_its_process_lives(device, children):
    sender, pipe = children.talk(fault_and_send, device)
    for _ in range(2):
        with pytest.raises(ipcmem.IncompleteBuffer):
            receive(pipe).wait()
        pipe.send("again")
    wait_until(lambda: device.stats().used == 0)
    assert sender.is_alive()
    kill(sender)


def test_synchronize_waits_for_every_stream(device):
    stream = kernels.fill_late(device.zeros(SIZE), 1, seconds=0.5)
    ipcmem.synchronize()
    assert not kernels.is_busy(stream) and device.stats().used == 0


def test_a_named_stream_fences_only_that_stream(device):
    quick = kernels.side_stream()
    buffer, other = device.zeros(SIZE, stream=quick), device.zeros(SIZE)
    slow = kernels.fill_late(other, 1, seconds=4)
    kernels.fill_late(buffer, 5, seconds=0.3, stream=quick)
    arrived = pickle.loads(dumps(buffer))
    arrived.use_stream(quick)
    assert all_are(arrived, 5)
    del buffer, arrived
    wait_until(lambda: device.stats().buffers == 1)
    assert kernels.is_busy(slow)


def test_work_on_an_earlier_named_stream_stays_covered(device):
    first, second = kernels.side_stream(), kernels.side_stream()
    buffer = device.zeros(SIZE, stream=first)
    kernels.fill_late(buffer, 6, seconds=1, stream=first)
    buffer.use_stream(second)
    assert all_are(pickle.loads(dumps(buffer)), 6)


@pytest.mark.parametrize("where", ["this thread", "another thread"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_torch_graph_capture_survives_a_drop_and_a_send(device, torch, where, own_stream):
    buffers, tickets = [device.zeros(SIZE), device.zeros(SIZE)], []
    total, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()

    def drop_and_send():
        tickets.append(dumps(buffers.pop()))
        buffers.clear()

    with torch.cuda.graph(graph, stream=torch.cuda.Stream() if own_stream else None):
        total += 1
        if where == "this thread":
            drop_and_send()
        else:
            (thread := threading.Thread(target=drop_and_send)).start()
            thread.join()
        time.sleep(0.2)  # the background thread gets its chance to ruin it
        total += 1
    graph.replay()
    assert total.tolist() == [2] * 4
    wait_until(lambda: device.stats().buffers == 1)
    assert all_are(pickle.loads(tickets[0]), 0)


def capture_with_cupy(device):
    import cupy

    buffer, total = device.zeros(SIZE), cupy.zeros(4)
    total += 1
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        total += 1
        del buffer
        time.sleep(0.1)
        stream.end_capture().launch()
        assert total.tolist() == [2] * 4


def test_a_cupy_graph_capture_survives_the_first_drop_in_a_process(device, children, cupy):
    finish(children.start(capture_with_cupy, device))


def test_a_graph_capture_survives_a_trim_by_another_process(gpu_pool, children, torch):
    gpu_pool.zeros(SIZE)
    ipcmem.synchronize()
    total, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += 1
        finish(children.start(gpu_pool.trim))
        total += 1
    graph.replay()
    assert total.tolist() == [2] * 4
    wait_until(lambda: gpu_pool.stats().reserved == 0)


def test_a_graph_capture_survives_a_wait_for_a_sender(device, children, torch):
    device.zeros(SIZE)
    total, graph, queue = torch.zeros(SIZE, dtype=torch.uint8, device="cuda"), torch.cuda.CUDAGraph(), spawn.Queue()
    total += total
    children.start(send_while_writing, queue, device)
    buffer = queue.get(timeout=60)
    with torch.cuda.graph(graph):
        total += buffer.torch()
    graph.replay()
    assert (total == 7).all()


def test_capturing_postpones_fences_until_it_ends(device):
    buffer = device.zeros(SIZE)
    with ipcmem.capturing():
        arrived = pickle.loads(dumps(buffer))
        assert not arrived.wait(0.1)
        with pytest.raises(RuntimeError, match="capture"):
            ipcmem.synchronize()
    assert all_are(arrived, 0)


def test_a_view_of_a_block_that_two_references_use_on_different_streams_is_fenced_for_both(client, device, torch):
    first, second = kernels.side_stream(), kernels.side_stream()
    q, one = client.queue(), device.zeros(SIZE, stream=first)
    other = pickle.loads(dumps(one))
    other.use_stream(second)
    for value, (buffer, stream) in enumerate([(one, first), (other, second)], 1):
        views = one.torch(), other.torch()
        kernels.fill_late(buffer, value, seconds=0.3, stream=stream)
        q.put(views[0])
        assert (q.get() == value).all()


@pytest.mark.parametrize("sent", [False, True])
def test_work_on_a_named_stream_stays_covered_after_the_stream_is_closed(make_gpu_pool, sent):
    pool = make_gpu_pool(capacity=SIZE)
    buffer = pool.zeros(SIZE, stream=(stream := kernels.side_stream()))
    kernels.fill_late(buffer, 6, seconds=0.5, stream=stream)
    stream.close()
    successors = [kernels.side_stream() for _ in range(4)]  # one may get its handle
    if sent:
        assert buffer.__cuda_array_interface__["stream"] is None
        assert all_are(pickle.loads(dumps(buffer)), 6)
    del buffer
    reused = pool.zeros(SIZE, stream=successors[0])
    ipcmem.synchronize()
    assert all_are(reused, 0)


def drop_in_a_callback(device):
    buffers, seen = [device.zeros(SIZE)], []
    stream, fencer = kernels.fill_late(buffers[0], 1, seconds=0.2), device._session.watcher

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def callback(_):
        before = fencer.issued
        buffers.clear()
        seen.append((fencer.issued - before, fencer.error, fencer.postponed))

    assert not ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(ctypes.c_void_p(int(stream.handle)), callback, None)
    wait_until(lambda: seen and device.stats().used == 0)
    assert seen == [(0, 0, True)]


def test_a_drop_in_a_stream_callback_leaves_the_driver_alone(device, children):
    finish(children.start(drop_in_a_callback, device))


def send_in_a_callback(client):
    import torch

    queue, buffer, target = client.queue(), client.pool("cuda:0").zeros(SIZE), torch.zeros(SIZE, pin_memory=True)
    queue.put([buffer, target]), queue.get()
    target.copy_(torch.ones(SIZE, device="cuda"), non_blocking=True)
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: queue.put([buffer, target]))
    assert not ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(None, callback, None)
    arrived, downloaded = queue.get(timeout=30)
    assert all_are(arrived, 0) and downloaded.all()


def test_a_stream_callback_can_send_a_download(client, children, torch):
    finish(children.start(send_in_a_callback, client))


def compile_beside_a_sender(device):
    import torch

    stop, sent = threading.Event(), []

    def send_and_drop():
        while not stop.wait(0.0005):
            sent.append(pickle.loads(dumps(buffer)).nbytes)

    @torch.library.custom_op("test::dawdle", mutates_args=())
    def dawdle(x: torch.Tensor) -> torch.Tensor:
        captured.append(torch.cuda.is_current_stream_capturing())
        time.sleep(0.1)
        return x + 1

    dawdle.register_fake(torch.empty_like)
    buffer, captured = device.zeros(SIZE), []
    compiled = torch.compile(lambda x: dawdle(x) * 2, backend="cudagraphs")
    (thread := threading.Thread(target=send_and_drop, daemon=True)).start()
    results = [compiled(torch.full((4,), float(step), device="cuda")).tolist() for step in range(4)]
    stop.set()
    thread.join()
    assert results == [[2.0 * step + 2] * 4 for step in range(4)] and any(captured) and sent


def test_a_capture_that_torch_compile_makes_survives_other_threads(device, children, torch):
    finish(children.start(compile_beside_a_sender, device))
