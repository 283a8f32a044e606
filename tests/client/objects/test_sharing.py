"""The one rule, through everything that follows it."""

import collections
import copy
import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ipcmem
from tests.support import KiB, MiB, churn, finish, holds, pattern, python, receive

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Sample:
    image: object
    label: int


class Tagged(np.ndarray):
    pass


def test_containers_arrive_as_themselves(carry, host):
    big, small = pattern(1, MiB).reshape(1024, -1), np.arange(3.0)
    sent = {"pair": Pair(big, [small, None]), "sample": Sample(host.copy_from(pattern(2)), 7), 3: {"x"}}
    sent["self"] = sent
    got = carry(sent)
    assert type(got["pair"]) is Pair and type(got["pair"].left) is np.ndarray and got["self"] is got
    assert np.array_equal(got["pair"].left, big) and got["pair"].right[0].tolist() == [0, 1, 2] and got[3] == {"x"}
    assert type(got["sample"]) is Sample and got["sample"].label == 7 and holds(got["sample"].image, 2)
    assert ipcmem.buffer_of(got["pair"].left).pool is host
    got["pair"].right[0][0] = got["pair"].left[0, 0] = 5


@pytest.mark.parametrize("obj", [None, 0, "", b"", [], {"a": (1, 2.5)}, ValueError, range(3)], ids=repr)
def test_objects_without_arrays_travel_too(carry, obj):
    assert carry(obj) == obj


def test_unusual_arrays_keep_their_type_and_values(carry):
    arrays = [
        np.array([{"a": 1}, None]),
        np.ma.array([1, 2], mask=[True, False]),
        np.rec.array([(1, 2.0)] * 1000),
        pattern(3, 8 * KiB).view(Tagged),
        np.array(5),
        np.empty((0, 3)),
        np.array(["text"], np.dtypes.StringDType()),
        np.arange(4).astype("M8[D]"),
        np.broadcast_to(np.arange(3), (100_000, 3)),
        np.float32(1.5),
    ]
    for sent, got in [*zip(arrays, carry(arrays), strict=True), *((array, carry(array)) for array in arrays)]:
        assert (type(got), got.dtype, got.shape, got.tolist()) == (type(sent), sent.dtype, sent.shape, sent.tolist())


def test_a_private_array_is_copied_at_the_call(client):
    array = pattern(4, MiB)
    shared = client.share(array)
    array[:] = 0
    assert np.array_equal(pickle.loads(pickle.dumps(shared)), pattern(4, MiB))
    assert np.array_equal(pickle.loads(pickle.dumps(shared)), pattern(4, MiB))


@pytest.mark.parametrize("carry", ["share", "queue", "topic"], indirect=True)
def test_a_view_of_a_pool_goes_by_reference(carry, host):
    array = host.zeros((64, 64), "int32").numpy()
    got = carry({"view": array.T[3:, ::-2]})["view"]
    got[...] = 1
    assert array.sum() == 61 * 32 and host.stats().buffers == 1
    del array
    churn(host, 16 * KiB)
    assert got.all()


@pytest.mark.parametrize("carry", ["share", "queue", "topic"], indirect=True)
def test_a_read_only_view_stays_read_only(carry, host):
    assert not carry(host.zeros(10).as_readonly().numpy()).flags.writeable


def test_shared_storage_stays_shared(carry):
    for base in (np.zeros(8, "int64"), np.zeros(100_000, "int64")):
        whole, tail, odd, again = carry([base, base[3:], base.view("uint8")[1:], base])
        tail[0] = 1
        assert again is whole and whole[3] == 1 and odd[23] == 1 and not base.any()
        assert whole.flags.aligned


def test_a_slice_of_a_large_array_copies_only_the_slice(carry, host):
    table = np.arange(4000 * 4000, dtype="int32").reshape(4000, 4000)
    sent = [table[5, :2000], table[:, 3000], table[:, 3001], table[:, 3001]]
    got = carry(sent)
    assert all(np.array_equal(a, b) for a, b in zip(sent, got, strict=True))
    assert host.stats().used < 64 * KiB and np.shares_memory(got[2], got[3])


slices = st.builds(
    slice, st.none() | st.integers(0, 40), st.none() | st.integers(0, 40), st.sampled_from([1, 2, 7, -1, -3])
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(slices, slices, st.booleans()), min_size=1, max_size=4))
def test_any_views_keep_their_values_and_exactly_their_sharing(client, cuts):
    base = np.arange(1600.0).reshape(40, 40)
    sent = [(base.T if flip else base)[rows, columns] for rows, columns, flip in cuts]
    got = client.share(sent).load()
    for i, array in enumerate(sent):
        assert np.array_equal(got[i], array)
        for j in range(i):
            assert np.shares_memory(got[i], got[j]) == np.shares_memory(array, sent[j])


def test_many_small_arrays_cost_few_daemon_calls(client, carry, monkeypatch):
    sent = [pattern(seed, 50 * seed + 1) for seed in range(1000)]
    link, calls = client._session.link, []
    real = link.call
    monkeypatch.setattr(link, "call", lambda request: calls.append(request) or real(request))
    got = carry(sent)
    assert len(calls) < 30 and all(np.array_equal(a, b) for a, b in zip(sent, got, strict=True))


def test_a_failed_share_holds_nothing(client, host):
    small = client.register_pool("small", kind="host", capacity=MiB)
    with pytest.raises(ipcmem.PoolExhausted):
        client.share([pattern(1, MiB), pattern(2, MiB)], pool="small")
    with pytest.raises((pickle.PicklingError, AttributeError)):
        client.share([host.zeros(10), lambda: 0])
    assert small.stats().used == host.stats().used == 0


def test_an_array_of_another_daemon_is_copied(carry, own_daemon, host):
    buffer = ipcmem.connect(own_daemon.address).pool("host").copy_from(pattern(5, MiB))
    array, same = carry([buffer.numpy(), buffer])
    assert ipcmem.buffer_of(array).pool is host and np.array_equal(array, pattern(5, MiB))
    assert same.ptr == buffer.ptr


def test_tensors_arrive_as_they_were(carry, torch):
    noted = torch.ones(2)
    noted.note = "kept"
    tensors = [
        torch.randn(300, 200).T,
        torch.randn(3).bfloat16(),
        torch.randn(9000).to(torch.float8_e4m3fn),
        torch.tensor(3),
        torch.empty(0, 2),
        torch.randn(2, 3, 40, 40).contiguous(memory_format=torch.channels_last),
        torch.randn(4, dtype=torch.complex64).conj(),
        torch.randn(3, requires_grad=True),
        torch.nn.Parameter(torch.randn(2000)),
        torch.eye(3).to_sparse(),
        noted,
    ]
    got = carry(tensors)
    for a, b in zip(tensors, got, strict=True):
        assert (type(a), a.dtype, a.shape, a.requires_grad, a.layout) == (
            type(b),
            b.dtype,
            b.shape,
            b.requires_grad,
            b.layout,
        )
        assert a.to_dense().tolist() == b.to_dense().tolist()
    assert got[5].stride() == tensors[5].stride() and got[-1].note == "kept"
    assert carry(torch.empty(2, device="meta")).is_meta


def test_a_tensor_subclass_keeps_its_class(carry, torch):
    from tests.torch.module_kinds import Image

    got = carry(torch.arange(5000.0).as_subclass(Image))
    assert type(got) is Image and got.tolist() == list(range(5000))


def test_tensors_over_one_storage_get_one_storage(carry, torch):
    base = torch.zeros(100, 100)
    whole, row, tied, array = carry([base, base[7], base.detach(), base.numpy()])
    row += 1
    assert whole.sum() == tied.sum() == array.sum() == 100
    assert whole.untyped_storage().data_ptr() == row.untyped_storage().data_ptr()


def check_and_write(pipe):
    message = pipe.recv()
    message["x"] += 1
    pipe.send((type(message["x"]).__name__, str(message["x"].device), message["id"]))
    ipcmem.synchronize()


def test_a_tensor_in_any_pool_crosses_processes_by_reference(client, pool, children, torch):
    buffer = pool.zeros(10_000, "float32")
    worker, pipe = children.talk(check_and_write)
    pipe.send(client.share({"x": buffer.torch()[:5000], "id": 7}))
    assert receive(pipe) == ("Tensor", "cuda:0" if pool.kind == "device" else "cpu", 7)
    finish(worker)
    assert buffer.copy_to_host().sum() == 5000


@pytest.mark.gpu
def test_gpu_arrays_stay_on_their_device_or_go_where_they_can(client, carry, torch, cupy):
    base = torch.arange(100.0, device="cuda").reshape(10, 10)
    sent = [base, base[:, 1], cupy.arange(50)[::2], torch.ones(3), np.ones(3), base.clone()[:, 2]]
    for pool, places in [
        (None, ["cuda:0", "cuda:0", "cuda:0", None, None, "cuda:0"]),
        ("cuda:0", ["cuda:0", "cuda:0", "cuda:0", "cuda:0", None, "cuda:0"]),
        ("pinned", ["pinned", "pinned", "cuda:0", "pinned", "pinned", "pinned"]),
    ]:
        got = carry(sent, pool=pool)
        assert [(type(a), a.tolist()) for a in got] == [(type(a), a.tolist()) for a in sent]
        assert all(ipcmem.buffer_of(a).pool.name == name for a, name in zip(got, places, strict=True) if name)
        got[1].zero_()
        assert not got[0][:, 1].any()


def test_a_deep_copy_of_a_shared_object_has_bytes_of_its_own(client, host):
    shared = client.share({"array": pattern(1, MiB), "buffer": host.copy_from(pattern(2))})
    twin = copy.deepcopy({"shared": shared})["shared"]
    shared.load()["array"][:] = shared.load()["buffer"].numpy()[:] = 0
    del shared
    churn(host, MiB, count=4)
    assert (twin.load()["array"] == pattern(1, MiB)).all() and holds(twin.load()["buffer"], 2)


def test_a_pickle_that_was_saved_to_a_file_says_why_it_cannot_be_loaded():
    save = """
import pickle, sys, numpy, ipcmem
with ipcmem.Daemon() as daemon:
    pickle.dump(ipcmem.connect(daemon.address).share(numpy.ones(10_000)), sys.stdout.buffer)
"""
    with pytest.raises(ipcmem.StaleBuffer, match="saved to a file does not outlast its daemon"):
        pickle.loads(python(save, text=False).stdout)
