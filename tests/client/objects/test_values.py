"""What a program did not ask to share is a value, and what it did stays shared."""

import asyncio
import copy
import importlib.util
import io
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from ipcmem.client.objects.owning import MAPPED_BYTES

import ipcmem
from ipcmem.client.objects.parcel import INLINE_BYTES
from ipcmem.client.references.reference import locate
from tests.client.objects.value_programs import Program
from tests.gpu import kernels
from tests.support import (
    PATIENCE,
    KiB,
    MiB,
    churn,
    descriptors,
    finish,
    holds,
    in_a_child,
    pattern,
    succeeds,
    wait_until,
)

gpu = pytest.mark.gpu
LARGE = MAPPED_BYTES
SIZES = [8, INLINE_BYTES, INLINE_BYTES + 8, LARGE]


def through(client, item):
    (queue := client.queue()).put(item)
    return queue.get()


def is_sent_as_a_value(client, array):
    """It writes to the array."""
    (queue := client.queue()).put(array)
    array += 1
    return bool((queue.get() != array).all())


def is_in_a_pool(array):
    return locate(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()) is not None


def private_bytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * KiB


@pytest.mark.parametrize("seed", range(2))
def test_random_programs_agree_with_a_model_that_copies(client, children, seed):
    libraries = ["numpy"]
    if importlib.util.find_spec("torch"):
        libraries.append(importlib.import_module("torch").__name__)  # before the forks
    Program(client, children, seed, libraries).run(300)


@gpu
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("seed", "libraries", "pool"),
    [(1, ["cuda", "cupy"], None), (2, ["cuda", "cupy", "numpy"], None), (3, ["numpy", "torch"], "pinned")],
)
def test_random_programs_on_the_gpu_agree_too(client, children, torch, cupy, seed, libraries, pool):
    Program(client, children, seed, libraries, pool, "spawn", kills=3).run(600)


def test_a_single_reader_takes_the_bytes_where_they_lie(client, host):
    for carry in (lambda array: through(client, array), lambda array: pickle.loads(pickle.dumps(client.share(array)))):
        got = carry(pattern(1, LARGE))
        assert ipcmem.buffer_of(got).pool is host and host.stats().buffers == 1
        del got


def test_a_pickle_that_is_loaded_again_never_shows_its_first_readers_writes(client):
    data = pickle.dumps(shared := client.share(np.zeros(MiB)))
    pickle.loads(data)[:] = 1
    assert not pickle.loads(data).any()
    data = pickle.dumps(shared)
    del shared
    (last := pickle.loads(data))[:] = 1
    with pytest.raises(ipcmem.StaleBuffer, match="one load"):
        pickle.loads(data)
    assert last.all()


@pytest.mark.parametrize("size", SIZES)
def test_the_last_readers_writes_do_not_reach_an_earlier_reader(client, size):
    shared = client.share(np.zeros(size, "uint8"))
    first, last = pickle.dumps(shared), pickle.dumps(shared)
    del shared
    earlier = pickle.loads(first)
    pickle.loads(last)[:] = 1
    assert not earlier.any()

    (queue := client.queue()).put(np.zeros(size, "uint8"))
    with pytest.raises(KeyError), queue.claim() as earlier:
        raise KeyError
    queue.get(timeout=PATIENCE)[:] = 1
    assert not earlier.any()


@pytest.mark.parametrize("size", SIZES)
def test_what_a_failed_writable_claim_writes_later_does_not_reach_the_next_claim(client, size):
    (queue := client.queue()).put(np.zeros(size, "uint8"))
    with pytest.raises(KeyError), queue.claim(writable=True) as earlier:
        raise KeyError
    with queue.claim(PATIENCE) as own:
        earlier[:] = 1
        assert not own.any()


@pytest.mark.parametrize("count", [1, 512])
def test_readers_of_a_large_value_copy_only_the_pages_that_they_write(client, count):
    shared = client.share([np.ones(64 * MiB // count, "uint8") for _ in range(count)])
    before, opened = private_bytes(), shared.load() and descriptors()
    readers = [shared.load() for _ in range(4)]
    assert all(array.all() for arrays in readers for array in arrays) and descriptors() == opened
    readers[0][0][:10] = 0
    assert private_bytes() - before < 8 * MiB and readers[1][0].all()
    with pytest.raises(ValueError, match="does not view"):
        ipcmem.buffer_of(readers[0][0])


def test_keeping_one_mapped_array_keeps_neither_block_nor_pages_of_the_others(client, host):
    label, image = client.share([pattern(1, 8 * KiB), np.ones(64 * MiB, "uint8")]).load()
    image[:] = 2
    before = private_bytes()
    del image
    assert before - private_bytes() > 60 * MiB and host.stats().used == 8 * KiB
    churn(host, 8 * KiB)
    assert np.array_equal(label, pattern(1, 8 * KiB))


def test_dropping_a_mapped_array_keeps_the_writes_to_those_that_share_its_pages(client):
    arrays = client.share([np.zeros(9 * KiB, "uint8") for _ in range(LARGE // (9 * KiB) + 1)]).load()
    for array in arrays:
        array[:] = 1
    del array, arrays[::2]
    assert all(array.all() for array in arrays)


def read_after_closing_descriptors(shared):
    assert shared.load().all()
    (fd,) = (file.fd for file in shared._session.segments._files.values())
    os.dup2(os.open("/dev/zero", os.O_RDWR), fd)
    assert shared.load().all()


def test_a_descriptor_that_the_program_has_replaced_is_not_mapped(client, children):
    assert succeeds(in_a_child(read_after_closing_descriptors, client.share(np.ones(LARGE, "uint8"))))


def test_a_forked_child_keeps_a_mapped_value(client, host):
    held, (wait, go) = [client.share(pattern(1, LARGE)).load()], os.pipe()

    def check():
        os.read(wait, 1)
        assert np.array_equal(held[0], pattern(1, LARGE))

    child = in_a_child(check)
    held.clear()
    overwritten = churn(host, LARGE, 3)
    os.write(go, b".")
    assert succeeds(child) and overwritten
    os.close(wait), os.close(go)


@pytest.mark.parametrize("size", [100, MiB, LARGE])
def test_a_readers_own_tensors_keep_their_kinds_and_their_common_storage(client, torch, size):
    base = torch.arange(size, dtype=torch.float32)
    sent = [base, base[3:50:2], torch.nn.Parameter(base.bfloat16()), base.clone().reshape(4, -1).T, base[:0]]
    shared = client.share([*sent, pickle.PickleBuffer(pattern(1, size))])
    *got, raw = shared.load()
    assert [(type(a), a.dtype, a.stride()) for a in got[:4]] == [(type(a), a.dtype, a.stride()) for a in sent[:4]]
    assert all(map(torch.equal, got, sent)) and bytes(raw) == pattern(1, size).tobytes()
    assert got[0].untyped_storage().data_ptr() == got[1].untyped_storage().data_ptr()
    assert not got[0].zero_().any() and not got[1].any() and shared.load()[1].equal(sent[1])


def test_a_claim_needs_no_room_in_the_pool_that_its_items_fill(client, make_pool, torch):
    queue = client.queue(pool=(pool := make_pool(2 * MiB)))
    if pool.kind != "host":
        torch.zeros(1, device="cuda")  # only a process that uses CUDA pins memory
    for number in range(2):
        queue.put(torch.full((MiB,), number, dtype=torch.uint8))
    with queue.claim() as first, queue.claim() as second:
        assert (first.is_cuda, first.is_pinned()) == (pool.kind == "device", pool.kind == "pinned")
        assert not first.any() and second.all()
    wait_until(lambda: not pool.stats().used)


@pytest.mark.parametrize("size", SIZES)
def test_batches_and_asyncio_retry_with_the_items_as_they_were_put(client, size):
    queue = client.queue()
    for _ in range(2):
        queue.put(np.ones(size // 8))

    async def double_and_fail():
        async with queue.aclaim() as item:
            item *= 2
            raise OSError

    with pytest.raises(OSError), queue.claim_batch(2) as batch:
        for item in batch:
            item *= 2
        raise OSError
    with pytest.raises(OSError):
        asyncio.run(double_and_fail())
    assert [queue.get().max(), queue.get().max()] == [1, 1]


@pytest.mark.parametrize("size", SIZES)
def test_writable_false_is_read_only_and_leaves_a_buffer_as_it_is(client, host, size):
    got = client.share([np.ones(size // 8), host.zeros(1)], writable=False).load()
    assert not got[0].flags.writeable and not got[1].readonly
    assert is_in_a_pool(got[0]) or size <= INLINE_BYTES


@pytest.mark.parametrize("wrong", ["no", 0, 1])
def test_writable_is_none_true_or_false(client, wrong):
    for call in (lambda: client.share(1, writable=wrong), lambda: client.queue().claim(writable=wrong)):
        with pytest.raises(TypeError, match="writable must be None, True or False"):
            call()


def test_a_copy_of_a_shared_has_bytes_of_its_own_and_the_same_writable(client):
    second = copy.deepcopy(first := client.share(np.zeros(3), writable=True))
    second.load()[:] = 1
    assert second.load().all() and not first.load().any()


@pytest.mark.parametrize("size", [100, LARGE])
def test_a_writable_subscriber_does_not_change_what_another_has_claimed(client, size):
    topic = client.topic()
    with topic.subscribe(writable=True) as first, topic.subscribe(writable=True) as second:
        topic.publish(np.zeros(size, "uint8"))
        with first.claim() as own:
            second.get()[:] = 7
            assert not own.any()


@pytest.mark.parametrize("size", [100, 10_000])
def test_writable_holds_for_out_of_band_buffers_of_any_size(client, size):
    (queue := client.queue()).put(memoryview(bytearray(size)))
    with pytest.raises(OSError), queue.claim(writable=True) as raw:
        raw[0] = 7
        raise OSError
    with queue.claim(writable=False) as raw:
        assert raw[0] == 7 and raw.readonly


@gpu
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_claims_copy_on_the_gpu_is_ahead_of_every_stream(client, torch, is_busy):
    queue, side, busy = client.queue(), torch.cuda.Stream(), torch.cuda.Stream()
    for number in range(1, 4):
        queue.put(torch.full((256 * MiB,), number, dtype=torch.uint8, device="cuda"))
        torch.cuda.synchronize()
        with torch.cuda.stream(busy):
            kernels.sleep(0.2 * is_busy)
        with queue.claim() as tensor, torch.cuda.stream(side):
            assert tensor[-1].item() == number
            assert number == 1 or not is_busy or not busy.query()


def test_a_small_out_of_band_view_of_a_buffer_stays_shared(client, host):
    through(client, memoryview(buffer := host.zeros(10)))[0] = 7
    assert buffer[0] == 7


def test_buffer_of_sends_a_received_array_on_without_a_copy_and_leaves_it_a_value(client, host):
    array = through(client, np.zeros(MiB))
    again = through(client, buffer := ipcmem.buffer_of(array))
    assert host.stats().buffers == 1 and is_sent_as_a_value(client, array) and again[0] == 1
    for view in (buffer.numpy, again.numpy, lambda: np.from_dlpack(buffer), lambda: np.asarray(buffer)):
        assert not is_sent_as_a_value(client, view())
    del again, view
    assert is_sent_as_a_value(client, array)


def test_the_store_takes_a_snapshot_of_all_but_a_buffer(client, host):
    buffer = host.zeros(100)
    client.store["kept"] = [buffer, buffer.numpy(), client.share(buffer.numpy()), memoryview(buffer)]
    buffer.numpy()[:] = 1
    assert [bool(np.any(each)) for each in client.store.pop("kept")] == [True, False, False, False]


def test_setdefault_returns_what_is_stored(client):
    first = client.store.setdefault("counts", np.zeros(4))
    client.store.get("counts", writable=True)[:] = 1
    assert first.all() and not first.flags.writeable and client.store.pop("counts").all()


# Saving


def test_a_buffer_is_not_silently_unequal_to_a_tensor_or_to_text(host, torch):
    zeros = host.zeros(3)
    assert zeros[0] == torch.tensor(0.0) and host.copy_from(np.array([b"a"]))[0] == b"a"
    with pytest.raises(TypeError, match="not one number"):
        assert zeros == torch.zeros(3)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_other_picklers_refuse_a_buffer_and_name_the_ways_out(client, host, protocol):
    buffer = host.copy_from(pattern(1))
    with pytest.raises(TypeError, match=r"client\.share\(buffer\).*copy_to_host\(\)"):
        pickle.dumps({"x": buffer}, protocol)
    assert not host.stats().in_transit and holds(pickle.loads(pickle.dumps(client.share(buffer), protocol)), 1)


def test_torch_save_refuses_a_buffer_and_saves_its_view(host, torch):
    buffer, file = host.copy_from(pattern(1)), io.BytesIO()
    with pytest.raises(TypeError, match="copy_to_host"):
        torch.save({"x": buffer}, io.BytesIO())
    torch.save(buffer.torch(), file)
    assert torch.load(io.BytesIO(file.getvalue())).equal(buffer.torch())


def test_another_daemons_buffer_still_travels_in_an_item(client, own_daemon):
    assert holds(through(client, [ipcmem.connect(own_daemon.address).pool("host").copy_from(pattern(1))])[0], 1)


# torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def place(request, daemon, torch, monkeypatch):
    monkeypatch.setenv("IPCMEM_ADDRESS", daemon.address)
    return request.param


def by_queue(tensor):
    (queue := importlib.import_module("ipcmem.torch.multiprocessing").SimpleQueue()).put(tensor)
    return queue.get()


def by_pipe(tensor):
    ours, theirs = importlib.import_module("ipcmem.torch.multiprocessing").Pipe()
    ours.send([tensor[1:]])
    return theirs.recv()[0]


@pytest.mark.parametrize("drop_in", [by_queue, by_pipe])
def test_a_tensor_that_the_drop_in_has_moved_is_a_value_until_the_program_shares_it(client, torch, place, drop_in):
    received = drop_in(tensor := torch.zeros(10_000, device=place))
    assert is_in_a_pool(tensor) and is_sent_as_a_value(client, tensor) and received.all()
    del tensor
    assert is_sent_as_a_value(client, received)
    address = received.data_ptr()
    assert received.share_memory_().data_ptr() == address and received.is_shared()
    assert not is_sent_as_a_value(client, received)


def check_kind(client, tensor, is_value):
    assert is_sent_as_a_value(client, tensor) == is_value


@pytest.mark.parametrize("is_value", [False, True])
def test_a_tensor_keeps_its_kind_through_multiprocessing(client, torch, place, children, is_value):
    tensor = through(client, torch.zeros(10_000, device=place))
    finish(children.start(check_kind, client, tensor if is_value else tensor.share_memory_(), is_value))
    assert tensor.all()  # as with torch


def test_our_share_memory_shares_a_received_tensor_and_a_mapped_one(client, torch, place):
    zeros = torch.zeros(MiB, device=place)
    for tensor in (through(client, zeros), client.share(zeros).load()):
        assert not is_sent_as_a_value(client, ipcmem.torch.share_memory_(tensor))


def test_a_tensor_in_torchs_own_shared_memory_is_copied(client, torch):
    tensor = torch.zeros(10_000).share_memory_()
    assert tensor.is_shared() and not is_in_a_pool(tensor) and is_sent_as_a_value(client, tensor)


def test_a_stored_checkpoint_does_not_train_on(client, torch, place):
    model = ipcmem.torch.share_memory_(torch.nn.Linear(64, 64, device=place))
    client.store["best"], bias = model.state_dict(), model.bias.detach().clone()
    model.bias.data += 1
    assert client.store.pop("best")["bias"].equal(bias)


def test_hogwilds_usual_line_leaves_the_weights_in_their_pool(client, torch, place):
    ipcmem.torch.share_module(client, "model", torch.nn.Linear(64, 64, device=place))
    ipcmem.torch.load_module(client, "model", writable=True).share_memory().bias.data.fill_(5)
    ipcmem.synchronize()
    assert (client.store.pop("model")["tensors"]["bias"] == 5).all()


def test_share_memory_takes_a_modules_gradients_along(client, torch, place):
    model = torch.nn.Linear(2, 1, device=place)
    model.bias.grad, model.weight.grad = torch.zeros(1, device=place), torch.ones(1, 2, device=place).to_sparse()
    assert not is_sent_as_a_value(client, ipcmem.torch.share_memory_(model).bias.grad) and model.weight.grad.is_sparse


def test_a_shared_modules_buffer_serves_every_reader(client, host, torch):
    (module := torch.nn.Identity()).table = host.copy_from(pattern(1))
    ipcmem.torch.share_module(client, "model", module)
    del module
    assert [holds(ipcmem.torch.load_module(client, "model").table, 1) for _ in range(2)] == [True, True]
    del client.store["model"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_batch_is_a_value_and_is_not_copied_again(client, host, torch, workers):
    received = through(client, torch.zeros(2, 5000))
    options = {"num_workers": workers, "client": client, "pool": "host", "multiprocessing_context": workers and "fork"}
    options = {name: value for name, value in options.items() if value}
    (batch,) = ipcmem.torch.DataLoader(received, batch_size=2, **options)
    assert host.stats().buffers == 2 and is_in_a_pool(batch) and is_sent_as_a_value(client, batch)
    for sample in ipcmem.torch.DataLoader(received, batch_size=None, **options):
        sample += 1
    assert bool(received.any()) == (not workers)
