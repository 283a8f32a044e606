"""Objects as programs really build them, of any size."""

import itertools
import pickle
import threading
import time

import numpy as np
import pytest

import ipcmem
from tests.support import PATIENCE, KiB, MiB, churn, pattern


def test_out_of_band_buffers_are_copied_once_and_mapped_by_every_reader(client, host):
    pa = pytest.importorskip("pyarrow")
    client.store["table"] = table = pa.table({"x": np.arange(100_000), "y": ["text"] * 100_000})
    first, second = client.store["table"], client.store["table"]
    assert first.equals(table) and host.stats().used < 1.2 * table.nbytes
    assert first["x"].chunk(0).buffers()[1].address == second["x"].chunk(0).buffers()[1].address
    client.store["table"] = first
    assert client.store.pop("table").equals(table)


def test_out_of_band_buffers_keep_their_order_and_their_flags(carry):
    sent = [bytearray(b"a" * 9000), b"b" * 10, b"c" * 5000]
    got = carry([np.ones(2000), *map(pickle.PickleBuffer, sent)])[1:]
    assert [bytes(raw) for raw in got] == sent and [memoryview(raw).readonly for raw in got] == [False, True, True]
    assert carry(got) == sent


def test_out_of_band_buffers_take_the_chosen_pool_unless_it_is_full(client, carry):
    small = client.register_pool("small", kind="host", capacity=MiB)
    for size, name in [(100 * KiB, "small"), (2 * MiB, "host")]:
        got = np.frombuffer(carry([pickle.PickleBuffer(pattern(1, size))], pool=small)[0], "uint8")
        assert ipcmem.buffer_of(got).pool.name == name and np.array_equal(got, pattern(1, size))


def test_frames_sparse_matrices_and_images_travel(carry):
    pd, sparse, image = (pytest.importorskip(name) for name in ("pandas", "scipy.sparse", "PIL.Image"))
    numbers = np.arange(3000)
    frame = pd.DataFrame({"n": numbers, "t": numbers.astype("M8[s]"), "s": map(str, numbers)})
    frame["c"] = frame["s"].astype("category")
    matrix, picture = sparse.eye(5000, format="csr"), image.fromarray(pattern(1, 300 * 300).reshape(300, 300))
    got = carry([frame, matrix, picture])
    assert got[0].equals(frame) and not (got[1] != matrix).nnz and got[2].tobytes() == picture.tobytes()
    ipcmem.buffer_of(got[1].data)


def test_a_masked_array_is_mapped_and_keeps_its_settings(carry):
    sent = np.ma.array(np.arange(9000.0), mask=np.arange(9000) % 2, fill_value=-1, hard_mask=True)
    got = carry(sent)
    assert got.tolist() == sent.tolist() and got.fill_value == -1 and got.hardmask
    assert ipcmem.buffer_of(got.data).nbytes == 72_000 and ipcmem.buffer_of(got.mask).nbytes == 9000


@pytest.mark.parametrize("carry", ["queue", "topic", "store"], indirect=True)
def test_the_pools_capacity_is_the_only_limit_on_a_pickle(client, carry):
    roomy, small = (client.register_pool(f"{n}", kind="host", capacity=n * MiB) for n in (80, 1))
    item = {"clip": bytes(range(256)) * 280_000, "more": bytearray(100_000), "text": "é" * 100_000, "id": np.arange(3)}
    got = carry(item, pool=roomy)
    assert got.pop("id").tolist() == item.pop("id").tolist() and got == item and roomy.stats().reserved > 64 * MiB
    with pytest.raises(ipcmem.PoolExhausted, match="whole capacity is 1 MiB"):
        carry(item, pool=small)
    assert carry(bytes(2 * MiB), pool=small) == bytes(2 * MiB)  # what a message can hold takes none of it


@pytest.mark.parametrize("sizes", [[32 * MiB + 3], [5000, 17 * MiB + 1, 4097, 9 * MiB - 1, 8 * MiB, 70_001]])
def test_a_copy_that_threads_share_misses_no_byte(carry, sizes):
    sent = [pattern(seed, size) for seed, size in enumerate(sizes)]
    assert all(map(np.array_equal, carry(sent), sent))


def test_thousands_of_small_arrays_travel(carry):
    rows = [np.full(768, number, "float32") for number in range(25_000)]
    rows.append(np.arange(100)[::-3])
    got = carry(rows)
    assert [row[-1] for row in got[:-1]] == list(range(25_000)) and got[-1].tolist() == rows[-1].tolist()


@pytest.mark.parametrize("carry", ["share", "queue", "topic"], indirect=True)
def test_a_kept_label_does_not_keep_its_image(carry, host):
    labels = [carry({"image": pattern(n, 200 * KiB), "label": pattern(n, 8 * KiB)})["label"] for n in range(20)]
    assert host.stats().used == 20 * 8 * KiB
    churn(host, 8 * KiB)
    assert all(np.array_equal(label, pattern(n, 8 * KiB)) for n, label in enumerate(labels))


def test_an_item_that_nearly_fills_its_pool_fits(client, carry):
    sent = [pattern(n, 8 * KiB + 1) for n in range(120)]  # each rounds up to 9 KiB, or packs into 8.5
    got = carry(sent, pool=client.register_pool("tight", kind="host", capacity=MiB))
    assert all(np.array_equal(a, b) for a, b in zip(sent, got, strict=True))


def test_an_item_that_waits_for_room_holds_none_of_its_blocks_meanwhile(client, monkeypatch):
    """Or two senders, each with a part in hand, would wait for each other."""
    pool, used = client.register_pool("p", kind="host", capacity=4 * MiB), []
    held, sender, sleep = [pool.empty(2 * MiB)], threading.get_ident(), time.sleep

    def look_and_make_room(seconds):
        if threading.get_ident() == sender and held:
            used.append(pool.stats().used)
            held.clear()
        sleep(seconds)

    item = [pattern(seed, MiB) for seed in range(3)]
    with pytest.raises(ipcmem.PoolExhausted) as refusal:
        client.share(item, pool=pool)
    assert refusal.tb and pool.stats().used == 2 * MiB  # nor do the frames that the error keeps
    del refusal
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", look_and_make_room)
        shared = client.share(item, pool=pool, timeout=PATIENCE)
    assert used == [2 * MiB] and np.array_equal(shared.load(), item)


def test_a_shared_object_inside_an_item_lives_as_long_as_the_item(client, host):
    client.store["value"] = [client.share(pattern(1, MiB)), client.share(bytes(MiB))]
    churn(host, MiB, 4)
    for _ in range(2):
        assert np.array_equal(client.store["value"][0], pattern(1, MiB)) and client.store["value"][1] == bytes(MiB)
    del client.store["value"]


@pytest.mark.parametrize("where", ["private", "pooled"])
def test_aliases_arrive_as_one_storage(carry, host, torch, where):
    tensor = torch.zeros(100_000) if where == "private" else host.zeros(100_000, "float32").torch()
    for sent in [(tensor, tensor[10:]), (tensor[:5000], tensor.view(torch.uint8)[3:])]:
        first, second = carry(sent)
        assert first.untyped_storage()._cdata == second.untyped_storage()._cdata
        assert (first.storage_offset(), second.storage_offset()) == (0, sent[1].storage_offset())


def test_neighbours_that_are_not_aliases_get_a_storage_each(carry, host, torch):
    memory = np.zeros(20_000, "float32")
    for whole in (memory, host.copy_from(memory).numpy()):
        first, second = carry([torch.from_numpy(whole[:10_000]), torch.from_numpy(whole[10_000:])])
        assert first.untyped_storage().nbytes() == second.untyped_storage().nbytes() == 40_000


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("size", [0, 10, 2000])
def test_a_bare_storage_travels_and_stays_its_tensors_storage(carry, torch, size):
    tensor = torch.arange(size, dtype=torch.int32)
    assert carry(tensor.untyped_storage()).tolist() == tensor.untyped_storage().tolist()
    typed, tail = carry([tensor.storage(), tensor[3:]])
    tail += 1
    assert typed.dtype == torch.int32 and typed.tolist() == [n + (n >= 3) for n in range(size)]


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_numpy_cannot_describe_travel(carry, torch):
    half = torch.ones(3000, dtype=torch.complex32)
    quantized = torch.quantize_per_tensor(torch.arange(9000.0), 0.5, 0, torch.qint32)
    nested = torch.nested.nested_tensor([torch.ones(2), torch.zeros(3000)])
    negated = torch.randn(3000, dtype=torch.complex64).conj().imag
    got = carry([half, quantized, nested, negated, torch.eye(99).to_sparse_csr()])
    assert got[0].to(torch.complex64).sum() == 3000 and got[1].dequantize().tolist() == list(range(9000))
    assert [part.tolist() for part in got[2].unbind()] == [[1, 1], [0] * 3000]
    assert torch.equal(got[3], negated) and torch.equal(got[4].to_dense(), torch.eye(99))


def as_bytes(torch, tensor):
    return torch.Tensor.view(
        tensor.detach().as_subclass(torch.Tensor), getattr(torch, f"int{8 * min(tensor.element_size(), 8)}")
    )


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_of_every_dtype_arrives_bit_for_bit(carry, torch):
    dtypes = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    quantized = {dtype for dtype in dtypes if str(dtype).startswith("torch.q")}
    for dtype in dtypes - quantized:
        whole = (torch.from_numpy(pattern(1, 64 * KiB)) % (2 if dtype is torch.bool else 255)).view(dtype)
        sent = [whole, whole[:10], whole.view(64, -1)[::2]]
        for tensor in [*sent, torch.nn.Parameter(whole, False)]:
            got = carry(tensor)
            assert (type(got), got.dtype, got.shape) == (type(tensor), dtype, tensor.shape)
            assert torch.equal(as_bytes(torch, got), as_bytes(torch, tensor)), dtype
    for dtype in quantized:
        sent = torch.quantize_per_tensor(torch.arange(9000.0) % 3, 1, 0, dtype)
        assert torch.equal(carry(sent).int_repr(), sent.int_repr())


def test_a_subclass_with_its_own_pickle_arrives_in_a_newer_dtype(carry, torch):
    global Own

    class Own(torch.Tensor):
        def __reduce_ex__(self, protocol):
            return super().__reduce_ex__(protocol)

    Own.__qualname__ = "Own"
    got = carry(torch.ones(9000).to(torch.float8_e5m2).as_subclass(Own))
    assert type(got) is Own and got.float().sum() == 9000


@pytest.mark.parametrize("left", [0, 64])
def test_a_tensor_whose_storage_was_freed_or_shrunk_is_refused(carry, host, torch, left):
    tensor = torch.ones(1 << 20, dtype=torch.complex64)
    views = tensor, tensor[5:], tensor[100:110], tensor[5::2], tensor.conj()
    tensor.untyped_storage().resize_(left)
    for view, send in itertools.product(views, (carry, host.copy_from)):
        with pytest.raises(ValueError, match=f"storage has only {left} bytes left"):
            send(view)


def test_a_shared_pickle_of_any_size_leaves_the_chosen_pool_to_the_arrays(client):
    small = client.register_pool("small", kind="host", capacity=MiB)
    shared = client.share([bytes(65 * MiB), pattern(1, MiB)], pool=small)
    pickled = pickle.dumps(shared)
    assert len(pickled) < KiB and pickle.loads(pickled)[0] == bytes(65 * MiB)


@pytest.mark.parametrize("carry", ["share", "queue", "topic"], indirect=True)
def test_a_kept_row_does_not_keep_the_others(carry, host, torch):
    row = carry(torch.ones(16, 4096).unbind())[3]
    assert host.stats().used == row.nbytes


def test_a_host_slice_with_gaps_arrives_in_c_order(carry, torch):
    sent = torch.rand(50, 50, 4).permute(2, 0, 1)[:3]
    assert torch.equal(carry(sent).view(-1), sent.reshape(-1))
