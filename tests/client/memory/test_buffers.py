"""Arguments, dtypes and the cost of holding buffers, on host memory."""

import array
import operator
import pickle
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest

import ipcmem
from tests.support import descriptors, dumps, holds, pattern, python
from tests.support.audit import assert_nothing_leaked


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"shape": -1}, r"shape \(-1,\)"),
        ({"shape": (0, -1)}, "negative"),
        ({"shape": (2, 2.5)}, r"not \(2, 2.5\)"),
        ({"shape": "8MiB"}, "not '8MiB'"),
        ({"shape": None}, "not None"),
        ({"shape": (2**40, 2**40)}, "too large"),
        ({"shape": 2**70}, "too large"),
        ({"shape": (1,) * 65}, "65 dimensions"),
        ({"shape": 4, "dtype": "float33"}, "dtype 'float33'"),
        ({"shape": 4, "dtype": None}, "dtype None"),
        ({"shape": 4, "dtype": object}, "Python objects"),
        ({"shape": 4, "dtype": [("a", "i4"), ("b", "O")]}, "Python objects"),
        ({"shape": 4, "dtype": "S"}, "no size"),
        ({"shape": 4, "timeout": -1}, "timeout"),
        ({"shape": 4, "timeout": "1"}, "timeout"),
        ({"shape": 4, "stream": "default"}, "stream must be"),
    ],
)
def test_a_bad_argument_is_named(host, arguments, named):
    with pytest.raises((TypeError, ValueError), match=named):
        host.empty(**arguments)


@pytest.mark.parametrize("shape", [6, np.int64(6), [2, 3], (np.int32(2), 3), np.array([2, 3]), range(2, 4)])
def test_shapes_are_read_as_numpy_reads_them(host, shape):
    buffer = host.empty(shape)
    assert buffer.shape == np.empty(shape).shape
    assert (buffer.dtype, buffer.nbytes) == (np.uint8, 6)


DTYPES = [
    *"?bBhHiIlLqQefdgFDG",
    *[">i4", "S5", "U3", "V7", "M8[ns]", "m8[s]"],
    [("x", "f4"), ("tag", "S3", (2,))],
    np.dtype([("a", "u1"), ("b", "f8")], align=True),
    np.dtype("f4", metadata={"unit": "m"}),
    *[ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2],
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_fixed_size_dtype_travels_bit_for_bit(host, dtype):
    buffer = host.empty((4, 8), dtype)
    bits = pattern(1, buffer.nbytes)
    buffer.numpy().reshape(-1).view("u1")[:] = bits
    arrived = pickle.loads(dumps(buffer))
    assert arrived.dtype == np.dtype(dtype) and arrived.dtype.metadata == np.dtype(dtype).metadata
    assert arrived.numpy().tobytes() == bits.tobytes()
    host.zeros((4, 8), dtype)  # the copy gets this block, which must not hold the right bytes by chance
    assert host.copy_from(arrived.numpy()).copy_to_host().tobytes() == bits.tobytes()


@pytest.mark.parametrize("shape", [(), (2, 3), (4, 0)])
def test_a_buffer_has_an_arrays_figures(host, shape):
    buffer, array = host.empty(shape, "float32"), np.empty(shape, "float32")
    assert (buffer.ndim, buffer.size, buffer.itemsize) == (array.ndim, array.size, array.itemsize)


def test_a_dtype_with_a_shape_adds_dimensions(host):
    assert host.empty(5, "(2,3)f4").shape == np.empty(5, "(2,3)f4").shape


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "bool", "complex64", "uint16"])
def test_torch_dtypes_go_in_and_out_bit_for_bit(pool, torch, name):
    bits = torch.from_numpy(pattern(2) % 2 if name == "bool" else pattern(2))
    buffer = pool.copy_from(bits.view(getattr(torch, name)))
    assert buffer.dtype.name == pool.empty(1, getattr(torch, name)).dtype.name == name
    tensor = pickle.loads(dumps(buffer)).torch()
    assert tensor.dtype == getattr(torch, name)
    assert torch.equal(tensor.view(torch.uint8).cpu(), bits)


def test_copy_from_reads_what_a_tensor_means(host, torch):
    values = torch.tensor([[1 + 2j, 3 - 1j]], requires_grad=True)
    for tensor in (values.conj(), values.conj().imag, values.T, values[0, 0], values.expand(3, 2)):
        assert host.copy_from(tensor).numpy().tolist() == tensor.tolist()
    with pytest.raises(TypeError, match="sparse"):
        host.copy_from(torch.eye(2).to_sparse())


class OnlyDLPack:
    def __init__(self, wrapped):
        self.__dlpack__, self.__dlpack_device__ = wrapped.__dlpack__, wrapped.__dlpack_device__


class OnlyArrayInterface:
    def __init__(self, wrapped):
        self.wrapped, self.__array_interface__ = wrapped, wrapped.__array_interface__


def test_copy_from_takes_every_protocol(host):
    values = np.arange(12, dtype="int16").reshape(3, 4)[:, ::2]
    for source in (
        OnlyDLPack(values),
        OnlyArrayInterface(values),
        memoryview(values),
        host.copy_from(values),
    ):
        copied = host.copy_from(source).numpy()
        assert copied.dtype == values.dtype and np.array_equal(copied, values)
    assert host.copy_from(b"abc").numpy().tolist() == [97, 98, 99]
    assert host.copy_from(array.array("d", [1.5])).numpy().tolist() == [1.5]
    assert host.copy_from([[1, 2]]).numpy().tolist() == [[1, 2]]


@pytest.mark.parametrize("source", ["text", None, {"a": 1}, np.array([None]), np.ma.array([1], mask=[True])])
def test_copy_from_refuses_what_it_cannot_copy_whole(host, source):
    with pytest.raises(TypeError):
        host.copy_from(source)


def test_a_gpu_view_of_a_host_buffer_says_what_to_use(host):
    for view in (host.empty(4).cupy, host.empty(4).cuda_core):
        with pytest.raises(TypeError, match='"pinned"'):
            view()


def test_one_element_converts_and_compares_by_its_value(pool):
    digits = pool.copy_from(np.array([49, 55, 0], "uint8"))  # as text, "1" and "7"
    assert (int(digits[0]), float(digits[1]), complex(digits[1])) == (49, 55.0, 55)
    assert digits[0] == 49 and digits[0] != 1 and [bool(digit) for digit in digits] == [True, True, False]
    assert digits == digits and digits != digits[:] and digits in {digits} and digits[:0]
    assert digits[0] == pool.copy_from([49.0])[0] != digits[1] and 0 in digits
    assert digits[2] < digits[0] <= 49 < digits[1] and max(digits) == 55
    for number in (49, 0.5, np.uint8(49), digits[0]):
        for relation in (operator.eq, operator.ne, operator.lt):
            with pytest.raises(TypeError, match="not one number"):
                relation(digits, number)
    with pytest.raises(TypeError, match="cannot be a key"):
        set(digits)
    for convert in (int, float, complex):
        with pytest.raises(TypeError, match="not one number"):
            convert(digits[:2])
    with pytest.raises(TypeError, match="through a view"):
        digits[0] = 1


def test_a_buffer_cannot_be_made_by_hand():
    with pytest.raises(TypeError, match=r"pool\.empty"):
        ipcmem.Buffer()


def test_a_buffer_goes_with_its_last_reference(host):
    buffer = host.empty(10)
    gone, view = weakref.ref(buffer), buffer.numpy()
    del buffer
    assert gone() is not None
    del view
    assert gone() is None and host.stats().used == 0


def test_views_and_pickles_leak_no_python_references(host):
    buffer = pickle.loads(dumps(host.empty(8, "float32")))
    before = sys.getrefcount(buffer), sys.getrefcount(buffer._reference), sys.getrefcount(buffer.dtype)
    for _ in range(100):
        pickle.loads(dumps(buffer)).numpy()
        buffer.numpy()
    assert (sys.getrefcount(buffer), sys.getrefcount(buffer._reference), sys.getrefcount(buffer.dtype)) == before


def test_ten_thousand_buffers_take_no_descriptor_or_mapping_each(host):
    def mappings():
        with open("/proc/self/maps") as lines:
            return sum("ipcmem-" in line for line in lines)

    host.zeros(1)
    before = descriptors(), mappings()
    buffers = [pickle.loads(dumps(host.empty(1, "int64"))) for _ in range(10_000)]
    for number, buffer in enumerate(buffers):
        buffer.numpy()[0] = number
    assert descriptors() - before[0] < 10 and mappings() - before[1] < 10
    assert [buffer.numpy()[0] for buffer in buffers] == list(range(10_000))


def test_the_leak_check_notices_a_leak(client, host):
    buffer = host.copy_from(pattern(3))
    with pytest.raises(AssertionError, match="still in use"):
        assert_nothing_leaked(client, seconds=0.05)
    assert holds(buffer, 3)


def test_importing_and_using_host_memory_loads_neither_cuda_nor_torch(daemon):
    code = """
import pickle, sys, ipcmem
client = ipcmem.connect(sys.argv[1])
pickle.loads(pickle.dumps(client.share(client.pool("host").zeros(4)))).numpy()
ipcmem.synchronize()
print([name for name in sys.modules if name.split(".")[0] in ("cuda", "torch", "cupy")])
print("libcuda" in open("/proc/self/maps").read())
"""
    assert python(code, daemon.address).stdout.split() == ["[]", "False"]
