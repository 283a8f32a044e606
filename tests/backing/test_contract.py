"""What every backing must do."""

import copy
import itertools
import mmap
import os
import pickle
import threading

import numpy as np
import pytest

import ipcmem
from tests.support import KiB, MiB, churn, dumps, finish, holds, kill, linger, pattern, receive, spawn, wait_until


def test_a_buffer_describes_itself_as_numpy_would(pool):
    buffer, array = pool.empty((3, 5, 7), "float32"), np.empty((3, 5, 7), "float32")
    for name in ("shape", "dtype", "strides", "nbytes"):
        assert getattr(buffer, name) == getattr(array, name)
    assert buffer.pool is pool
    assert not buffer.readonly
    assert buffer.ready and buffer.wait(0)
    assert pool.name in repr(buffer)


def test_buffers_are_aligned_and_do_not_overlap(pool):
    buffers = [pool.copy_from(pattern(size, size)) for size in (1, 511, 513, 4097, 70_000, MiB + 1) * 3]
    assert all(buffer.ptr % 512 == 0 for buffer in buffers)
    assert all(holds(buffer, buffer.nbytes) for buffer in buffers)
    spans = sorted((buffer.ptr, buffer.ptr + buffer.nbytes) for buffer in buffers)
    assert all(left[1] <= right[0] for left, right in itertools.pairwise(spans))


def test_zeros_clears_a_recycled_block(make_pool):
    pool = make_pool(capacity=MiB)
    address = pool.copy_from(pattern(1, MiB)).ptr
    buffer = pool.zeros((512, 512), "int32")
    assert buffer.ptr == address
    assert not buffer.copy_to_host().any()


@pytest.mark.parametrize("shape", [(), (0,), (1, 0), (2, 3)])
def test_odd_shapes_keep_their_shape_and_values(pool, shape):
    array = np.full(shape, 7, "int16")
    result = pickle.loads(dumps(pool.copy_from(array))).copy_to_host()
    assert result.shape == shape
    assert np.array_equal(result, array)
    assert np.array_equal(pool.zeros(shape, "int16").copy_to_host(), array * 0)


def test_copy_from_takes_any_layout(pool):
    array = pattern(2, 6 * 8 * 10).reshape(6, 8, 10).astype("float32")
    for view in (array.T, array[1:, ::2, 3:], array[::-1], np.broadcast_to(array[0, 0], (4, 10))):
        assert np.array_equal(pool.copy_from(view).copy_to_host(), view)


def test_deepcopy_copies_the_bytes_and_copy_does_not(pool):
    buffer = pool.copy_from(pattern(3))
    deep = copy.deepcopy(buffer)
    assert deep.ptr != buffer.ptr and holds(deep, 3)
    assert copy.copy(buffer).ptr == buffer.ptr


def test_stats_follow_the_buffers(pool):
    assert pool.stats() == ipcmem.PoolStats(64 * MiB, 0, 0, 0, 0)
    buffers = [pool.empty(MiB), pool.empty(1000)]
    ticket = dumps(buffers[0])
    stats = pool.stats()
    assert (stats.used, stats.buffers, stats.in_transit) == (MiB + KiB, 2, 1)
    assert stats.used <= stats.reserved <= stats.capacity
    pickle.loads(ticket)
    buffers.clear()
    stats = pool.stats()
    assert (stats.used, stats.buffers, stats.in_transit) == (0, 0, 0)


@pytest.mark.parametrize("capacity", [16 * MiB, 10_000_001])
def test_an_empty_pool_serves_its_whole_capacity(make_pool, capacity):
    pool = make_pool(capacity=capacity)
    small = [pool.zeros(size) for size in (100, 5000, 300_000, 2 * MiB)]
    del small
    whole = pool.copy_from(pattern(4, capacity))
    assert holds(whole, 4)
    del whole
    assert holds(pool.copy_from(pattern(5)), 5)


def test_a_full_pool_says_who_holds_it(make_pool):
    pool = make_pool(capacity=4 * MiB)
    held, ticket = pool.empty(2 * MiB), dumps(pool.empty(2 * MiB))
    with pytest.raises(ipcmem.PoolExhausted) as caught:
        pool.empty(2 * MiB)
    assert f"4 MiB of 4 MiB in use (pid {os.getpid()} holds 2 MiB; 2 MiB is in pickles" in str(caught.value)
    with pytest.raises(MemoryError, match="whole capacity is 4 MiB"):
        pool.empty(4 * MiB + 1, timeout=None)
    with pytest.raises(ipcmem.PoolExhausted):
        pool.empty(2 * MiB, timeout=0.05)
    pickle.loads(ticket)
    assert pool.empty(2 * MiB).ptr != held.ptr


def test_a_timeout_waits_for_memory_that_others_hold(make_pool):
    pool = make_pool(capacity=MiB)
    held = [pool.empty(MiB)]
    threading.Timer(0.2, held.clear).start()
    assert pool.empty(MiB // 2, timeout=None).nbytes == MiB // 2
    assert not held


def keep_mapped(pipe, buffer_pickle):
    pipe.send(holds(pickle.loads(buffer_pickle), 6))
    linger()


def test_trim_gives_back_what_every_client_has_unmapped(pool, children):
    _, pipe = children.talk(keep_mapped, dumps(pool.copy_from(pattern(6, 16 * MiB))))
    kept = pool.copy_from(pattern(7, 9 * MiB))
    assert receive(pipe)
    wait_until(lambda: pool.stats().buffers == 1)
    pool.trim()
    wait_until(lambda: pool.stats().reserved == 9 * MiB)
    assert holds(kept, 7)
    assert holds(pool.copy_from(pattern(8, 16 * MiB)), 8)


def send_and_exit(pool, queue):
    queue.put(pool.copy_from(pattern(9)))


def forward(source, target):
    target.put(source.get())


def test_a_buffer_outlives_its_sender_and_its_forwarder(pool, children):
    first, second = spawn.Queue(), spawn.Queue()
    finish(children.start(send_and_exit, pool, first))
    finish(children.start(forward, first, second))
    churn(pool)
    assert holds(second.get(timeout=10), 9)


def hold_forever(pipe, pool):
    buffers = [pool.zeros(MiB) for _ in range(5)]
    buffers[0].copy_to_host()
    pipe.send(buffers[0])
    linger()


def test_a_killed_worker_loses_what_it_held_but_not_what_it_sent(pool, children):
    process, pipe = children.talk(hold_forever, pool)
    sent = receive(pipe)
    sent.wait()
    assert pool.stats().used == 5 * MiB
    kill(process)
    wait_until(lambda: pool.stats().used == MiB)
    assert not sent.copy_to_host().any()
    del sent
    wait_until(lambda: pool.stats().used == 0)


def write_into(pipe, buffer):
    from ipcmem.client.memory import copying

    copying.clear(buffer)
    pipe.send("done")


def test_both_sides_see_the_same_memory(pool, children):
    buffer = pool.copy_from(pattern(10))
    _, pipe = children.talk(write_into, buffer)
    receive(pipe)
    assert not buffer.copy_to_host().any()


def test_a_torch_view_shares_the_bytes_and_keeps_them(pool, torch):
    buffer = pool.zeros((32, 32), "float32")
    tensor = buffer.torch()
    assert tensor.data_ptr() == buffer.ptr
    assert tensor.is_cuda == (pool.kind == "device")
    tensor += 3
    assert (buffer.copy_to_host() == 3).all()
    row = tensor[5]
    del buffer, tensor
    churn(pool)
    assert row.sum().item() == 96
    del row
    wait_until(lambda: pool.stats().used == 0)


def test_a_numpy_view_shares_the_bytes_and_keeps_them(pool):
    buffer = pool.copy_from(pattern(11))
    if pool.kind == "device":
        with pytest.raises(TypeError, match="copy_to_host"):
            buffer.numpy()
        return
    view = buffer.numpy()[100:]
    assert view.ctypes.data == buffer.ptr + 100
    del buffer
    churn(pool)
    assert np.array_equal(view, pattern(11)[100:])


def test_an_allocation_handle_keeps_its_buffer_until_it_is_closed(pool, backing):
    first = pool.empty(4 * KiB)
    with pool.copy_from(pattern(12)).allocation_handle() as handle:
        del first
        churn(pool)
        assert (handle.backing, handle.pool_uuid, handle.nbytes) == (backing[1], pool.uuid, 4 * KiB)
        assert 0 < handle.offset <= handle.segment_size - handle.nbytes
        wait_until(lambda: pool.stats().buffers == 1)
        if handle.backing == "memfd":
            with mmap.mmap(handle.fd, handle.segment_size) as mapping:
                assert mapping[handle.offset : handle.offset + handle.nbytes] == pattern(12).tobytes()
    assert handle.fd == -1
    wait_until(lambda: pool.stats().buffers == 0)


def test_a_pool_with_buffers_cannot_be_removed(client, pool):
    buffer = pool.copy_from(pattern(13))
    with pytest.raises(ipcmem.PoolInUse, match=f"pid {os.getpid()} holds"):
        client.remove_pool(pool.name)
    assert holds(buffer, 13)
    del buffer
    client.remove_pool(pool.uuid)
    assert pool not in client.pools()
    with pytest.raises(ipcmem.PoolNotFound, match="removed"):
        pool.empty(4 * KiB)


def test_a_uuid_registered_again_is_new_memory(client, pool, backing):
    ticket = dumps(pool.copy_from(pattern(14)))
    assert holds(pickle.loads(ticket), 14)
    client.remove_pool(pool)
    again = client.register_pool(pool.name, kind=backing[0], backing=backing[1], uuid=pool.uuid)
    fresh = again.copy_from(pattern(15))
    assert holds(fresh, 15)
    with pytest.raises(ipcmem.StaleBuffer):
        pickle.loads(ticket).copy_to_host()
