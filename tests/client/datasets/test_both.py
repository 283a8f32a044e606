"""What a `Packed` and a `Cache` have in common: indices, elements, travelling, and loaders."""

import collections
import copy
import dataclasses
import os
import pickle
import signal
import threading
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ipcmem
from tests.client.datasets.sources import Patterns, index_of, indices_of
from tests.gpu import kernels
from tests.support import MiB, finish, pattern, python, receive, server_of, suspend

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Annotated:
    boxes: np.ndarray


@pytest.fixture(params=["pack", "cache"])
def dataset_of(request):
    return lambda client, source: client.pack(source) if request.param == "pack" else client.cache(source, "1GiB")


@pytest.fixture(params=["packed", "hit", "miss", "miss when full"])
def read_back(request, client):
    """Each way in which an element can come."""

    def read(element):
        if request.param == "packed":
            return client.pack([None, element, None])[1]
        samples = client.cache([None, element], 1 if request.param == "miss when full" else "1GiB")
        first = samples[1]
        assert samples.stats().items == (request.param != "miss when full")
        return samples[1] if request.param == "hit" else first

    return read


def test_it_is_a_sequence_with_negative_and_numpy_indices(client, dataset_of):
    dataset = dataset_of(client, list("abcde"))
    assert isinstance(dataset, Sequence) and len(dataset) == 5 and "c" in dataset and dataset.index("d") == 3
    assert list(dataset) == list("abcde") and list(reversed(dataset)) == list("edcba")
    assert [dataset[index] for index in (-1, -5, np.int8(-2), np.uint64(1), np.array(2))] == list("eadbc")
    assert dataset[np.array([4, -5])] == dataset[[4, 0]] == ["e", "a"] and dataset[[]] == []
    assert list(dataset[3:0:-2]) == ["d", "b"]
    assert list(dataset_of(client, [])) == []
    with pytest.raises(TypeError, match="does not support item assignment"):
        dataset[0] = "z"


@pytest.mark.parametrize("index", [3, -4, 2**70, np.uint64(2**63), [0, 3]])
def test_an_index_out_of_range_is_named(client, dataset_of, index):
    with pytest.raises(IndexError, match=rf"index {np.max(index)} is out of range for 3 elements"):
        dataset_of(client, "abc")[index]


@pytest.mark.parametrize("index", ["0", 1.0, None, (0, 1), np.array([0.0]), np.array([True] * 3), np.eye(2, dtype=int)])
def test_what_is_no_index_is_refused(client, dataset_of, index):
    with pytest.raises(TypeError, match=r"must be (an )?integer"):
        dataset_of(client, "abc")[index]


LEAVES = st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary() | st.builds(bytearray)
TREES = st.recursive(LEAVES, lambda tree: st.lists(tree) | st.tuples(tree, tree) | st.dictionaries(st.text(), tree))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(TREES, max_size=6))
def test_plain_data_comes_back_equal(client, dataset_of, elements):
    dataset = dataset_of(client, elements)
    assert repr(list(dataset)) == repr(list(dataset)) == repr(elements)


def test_objects_keep_their_types_and_what_they_share(read_back):
    shared, circle = np.arange(3), []
    circle.append(circle)
    large = [bytes(pattern(1, MiB)), bytearray(pattern(2, MiB)), "é" * MiB]
    point, annotated, again, loop, *rest = read_back([Point(1, 2), Annotated(shared), shared, circle, *large])
    assert point == Point(1, 2) and type(point) is Point and annotated.boxes is again and loop[0] is loop
    assert rest == large and list(map(type, rest)) == [bytes, bytearray, str]


ARRAYS = {
    "plain": np.arange(24.0).reshape(2, 3, 4),
    "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
    "permuted": np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1),
    "strided": np.arange(100)[::-7],
    "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
    "read-only": np.frombuffer(b"abcdefgh", ">u2"),
    "scalar": np.array(3.5),
    "empty": np.empty((0, 3))[:, ::2],
    "dates": np.array(["2020-02-29"], "M8[D]"),
    "records": np.array([(1, "one")], [("number", "i2"), ("name", "U3")]),
    "objects": np.array([{}, "text"], object),
    "bfloat16": np.arange(3).astype(ml_dtypes.bfloat16),
    "masked": np.ma.masked_less(np.arange(4), 2),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_comes_back_equal_and_writable(read_back, name):
    array, (back, other) = ARRAYS[name], read_back([ARRAYS[name], np.arange(3, dtype="uint8")])
    assert (type(back), back.dtype, back.shape) == (type(array), array.dtype, array.shape)
    assert back.tolist() == array.tolist()
    assert back.flags.writeable and back.flags.aligned and not np.shares_memory(back, array) and other.sum() == 3
    assert back.strides == array.strides if name in ("fortran", "permuted") else back.flags.c_contiguous


class Text(str):
    def __dlpack_device__(self):
        raise TypeError("DLPack has no such type")


def test_other_objects_with_bytes_load_as_from_any_pickle(read_back):
    large = pattern(1, 3 * MiB).reshape(3, -1).T
    element = [pickle.PickleBuffer(b"ab"), np.arange(3), pickle.PickleBuffer(large), Text("text")]
    back, wanted = read_back(element), pickle.loads(pickle.dumps(element, 5))
    assert back.pop(1).tolist() == wanted.pop(1).tolist()
    assert back == wanted and list(map(type, back)) == [bytes, bytearray, Text]


def test_tensors_come_back_as_they_were(read_back, torch):
    plain, noted = torch.arange(24.0).reshape(2, 3, 4), torch.ones(2)
    noted.note = "kept"
    tensors = [plain, plain.permute(2, 0, 1), plain[1, :, ::2], plain.bfloat16(), torch.tensor(True), torch.empty(0, 2)]
    tensors += [torch.tensor([1j]).conj(), torch.nn.Parameter(plain), plain.to_sparse(), noted]
    back = read_back(tensors)
    for ours, theirs in zip(back, tensors, strict=True):
        assert (type(ours), ours.requires_grad, ours.layout) == (type(theirs), theirs.requires_grad, theirs.layout)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert back[1].stride() == tensors[1].stride() and back[-1].note == "kept"
    back[0].zero_()
    assert plain.sum() == back[1].sum() == 276


def test_a_row_of_a_large_tensor_costs_only_itself(client, host, torch):
    rows = torch.utils.data.TensorDataset(torch.rand(100, 1000))
    packed, cached = client.pack(rows), client.cache(rows, "1GiB")
    for dataset in packed, cached:
        assert torch.equal(torch.stack([row for (row,) in dataset]), rows.tensors[0])
    assert max(host.stats().used, cached.stats().nbytes) < 500_000


def test_a_write_reaches_neither_the_source_nor_the_next_read(client, dataset_of):
    source = [{"image": np.zeros(5000), "tags": []}]
    dataset = dataset_of(client, source)
    for _ in range(3):
        element = dataset[0]
        assert not element["image"].any() and not element["tags"]
        element["image"] += 1
        element["tags"].append("written")
    assert not source[0]["image"].any() and not source[0]["tags"]


def test_a_view_of_a_buffer_is_copied(read_back, host):
    buffer = host.copy_from(np.arange(5))
    back = read_back(buffer.numpy())
    buffer.numpy()[:] = 0
    assert back.tolist() == [0, 1, 2, 3, 4]


def test_an_element_that_cannot_be_kept_is_refused_with_its_index(client, host, read_back):
    for element in (lambda: 0), threading.Lock():
        with pytest.raises(TypeError, match=r"element 1 cannot be pickled: .*(lambda|lock)"):
            read_back({"inside": element})
    for element in host.zeros(3), client.queue(), client.share(1), client.pack([1]), client.cache([1], 1):
        with pytest.raises(TypeError, match="element 1 cannot be pickled: it holds a Buffer or another"):
            read_back([element])


@pytest.mark.gpu
def test_a_gpu_array_is_refused(read_back, device, torch, cupy):
    tensor = torch.ones(3, device="cuda")
    for array in tensor, tensor.to_sparse(), tensor.untyped_storage(), device.zeros(3).torch(), cupy.ones(3):
        with pytest.raises(TypeError, match="element 1 cannot be pickled: it holds a GPU array"):
            read_back({"array": array})


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_another_librarys_array_is_refused_only_on_a_gpu(daemon, platform):
    pytest.importorskip("jaxlib")
    code = "import sys, ipcmem, jax; print(*ipcmem.connect(sys.argv[1]).pack([jax.numpy.ones(2, 'bfloat16')]))"
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_PLATFORMS": platform}
    done = python(code, daemon.address, env=env, check=False)
    assert done.stdout == "[1 1]\n" if platform == "cpu" else "it holds a GPU array" in done.stderr


@pytest.mark.gpu
def test_a_download_that_is_in_flight_is_waited_for(read_back, torch):
    source, pinned = torch.ones(1000, device="cuda"), torch.zeros(1000, pin_memory=True)
    kernels.sleep(0.2)
    assert read_back(pinned.copy_(source, non_blocking=True)).sum() == 1000


def test_it_travels_by_each_of_our_own_ways(client, dataset_of, carry):
    arrived = carry({"dataset": dataset_of(client, Patterns(20))})["dataset"]
    assert indices_of(arrived) == list(range(20))


def test_another_pickler_is_refused_and_a_copy_needs_none(client, dataset_of):
    dataset = dataset_of(client, "abc")
    with pytest.raises(TypeError, match=r"client\.share\(dataset\).*list\(dataset\)"):
        pickle.dumps(dataset)
    assert list(pickle.loads(pickle.dumps(client.share(dataset)))) == list("abc")
    assert list(copy.copy(dataset)) == list(copy.deepcopy(dataset)) == list("abc")


def test_a_library_that_calls_its_class_is_told_what_to_do(client, dataset_of):
    with pytest.raises(TypeError, match=r"comes from client\.pack.*Subset"):
        type(dataset_of(client, "abc"))(["a"])


def read_when_told(pipe, dataset):
    pipe.send("ready")
    pipe.recv()
    pipe.send(indices_of(dataset))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_reads_it_while_the_server_is_stopped(daemon, client, children, dataset_of, method):
    dataset, server = dataset_of(client, Patterns(40, MiB // 2)), server_of(daemon)
    worker, pipe = children.talk(read_when_told, dataset, method=method)
    assert receive(pipe) == "ready" and index_of(dataset[7]) == 7
    del dataset
    suspend(server)
    try:
        pipe.send("go")
        assert receive(pipe) == list(range(40))
    finally:
        os.kill(server, signal.SIGCONT)
    finish(worker)


@pytest.mark.unaudited("it stops the daemon")
def test_it_outlives_its_daemon(dataset_of):
    with ipcmem.Daemon() as daemon:
        dataset = dataset_of(ipcmem.connect(daemon.address), Patterns(10))
        assert index_of(dataset[3]) == 3
    assert indices_of(dataset) == list(range(10))


@pytest.mark.parametrize("loader", ["torch's", "ours"])
def test_loaders_take_it_inside_subsets_with_a_distributed_sampler(client, dataset_of, torch, loader):
    data, dataset = torch.utils.data, dataset_of(client, Patterns(30))
    both = data.ConcatDataset([data.Subset(dataset, np.arange(10, 30)), data.Subset(dataset, torch.arange(10))])
    make = data.DataLoader if loader == "torch's" else lambda *a, **k: ipcmem.torch.DataLoader(*a, **k, client=client)
    seen = []
    for rank in range(2):
        sampler = data.DistributedSampler(both, num_replicas=2, rank=rank)
        for arrays, indices in make(both, 4, sampler=sampler, num_workers=2, multiprocessing_context="fork"):
            seen += indices_of(zip(arrays.numpy(), indices.tolist(), strict=True))
    assert sorted(seen) == list(range(30))


def test_neither_needs_torch(daemon):
    code = """
import sys
sys.modules["torch"] = None
import ipcmem, numpy as np
client = ipcmem.connect(sys.argv[1])
samples = client.cache(client.pack(np.eye(2)), "1MiB")
print(*samples, *samples)
"""
    assert python(code, daemon.address).stdout == "[1. 0.] [0. 1.] [1. 0.] [0. 1.]\n"
