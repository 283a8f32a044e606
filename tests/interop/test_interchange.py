"""Aliases, and buffers handed to other libraries by the standard protocols."""

import ctypes
import mmap
import pickle
import signal

import numpy as np
import pytest

import ipcmem
from tests.gpu import kernels
from tests.support import KiB, churn, dumps, holds, pattern, python, wait_until

gpu = pytest.mark.gpu
VALUES = np.arange(4 * 6 * 8, dtype="float32").reshape(4, 6, 8)
INDICES = [
    *[1, -1, (1, 2, 3), np.s_[2:4], np.s_[:, ::2, 1:], np.s_[::-1, 3], np.s_[..., None, 0], np.s_[3:1], ()],
    np.s_[np.int64(2), 5:100],
]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_a_slice_is_an_alias_that_travels(host, index):
    buffer = host.copy_from(VALUES)
    alias = pickle.loads(dumps(buffer[index]))
    assert alias.shape == VALUES[index].shape and np.array_equal(alias.numpy(), VALUES[index])
    alias.numpy()[...] = -1
    assert (buffer.numpy() == -1).sum() == VALUES[index].size


def test_strided_aliases_work_on_every_backing(pool, torch):
    buffer = pool.copy_from(VALUES)
    for index in INDICES:
        alias = pickle.loads(dumps(buffer[index]))
        assert np.array_equal(alias.copy_to_host(), VALUES[index])
        assert np.array_equal(pool.copy_from(alias).copy_to_host(), VALUES[index])
        if min(alias.strides, default=0) < 0:
            with pytest.raises(ValueError, match="negative strides"):
                alias.torch()
        else:
            assert alias.torch().tolist() == VALUES[index].tolist()


@pytest.mark.parametrize("index", [[0, 1], np.array([0]), True, "x", 1.0, 4, (0, 0, 0, 0)], ids=str)
def test_an_index_that_is_no_alias_is_refused(host, index):
    with pytest.raises((TypeError, IndexError)):
        host.copy_from(VALUES)[index]


def test_view_changes_dtype_and_shape_without_a_copy(host):
    buffer = host.copy_from(VALUES)
    assert np.array_equal(buffer.view("int16").numpy(), VALUES.view("int16"))
    assert np.array_equal(buffer.view("float64", (-1, 3)).numpy(), VALUES.view("float64").reshape(-1, 3))
    assert np.array_equal(buffer[:, :, ::2].view(shape=(24, 4)).numpy(), VALUES[:, :, ::2].reshape(24, 4))
    assert buffer.view("bfloat16").ptr == buffer.ptr and [len(row) for row in buffer] == [6] * 4
    for impossible in (lambda: buffer.view(shape=5), lambda: buffer[:, :3].view(shape=-1), lambda: buffer.view("S7")):
        with pytest.raises(ValueError):
            impossible()


def test_read_only_travels_and_is_kept_by_aliases(pool):
    buffer = pool.copy_from(VALUES)
    protected = pickle.loads(dumps(buffer.as_readonly()))[1:].view("int32")
    assert protected.readonly and not buffer.readonly
    assert np.array_equal(protected.copy_to_host(), VALUES[1:].view("int32"))
    if pool.kind != "device":
        with pytest.raises(ValueError, match="read-only"):
            protected.numpy()[0] = 1
        with pytest.raises(ValueError, match="WRITEABLE"):
            protected.numpy().setflags(write=True)
        assert memoryview(protected).readonly and not np.from_dlpack(protected).flags.writeable


@pytest.mark.parametrize("name", ["host", pytest.param("pinned", marks=gpu), pytest.param("cuda:0", marks=gpu)])
def test_the_mapping_enforces_read_only_against_torch(client, torch, name):
    buffer = client.pool(name).copy_from(pattern(1))
    code = "import pickle, sys; t = pickle.load(sys.stdin.buffer).torch(); print(t.sum().item(), flush=True)\n"
    done = python(code + "t.zero_().sum().item()", input=dumps(buffer.as_readonly()), text=False, check=False)
    assert int(done.stdout) == pattern(1).sum()
    assert b"CUDA error" in done.stderr if name == "cuda:0" else done.returncode == -signal.SIGSEGV
    assert holds(buffer, 1)


def test_buffer_of_finds_the_buffer_under_any_view(pool, torch):
    buffer = pool.copy_from(VALUES)
    views = [buffer.torch().permute(2, 0, 1)[1:]]
    if pool.kind != "device":
        views += [buffer.numpy().transpose(2, 0, 1)[1:], torch.from_numpy(buffer.numpy()[:, :, 1:]).permute(2, 0, 1)]
    if pool.kind != "host":
        views.append(buffer.cupy().transpose(2, 0, 1)[1:])
        assert ipcmem.buffer_of(buffer.cuda_core()).ptr == buffer.ptr
    for view in views:
        found = pickle.loads(dumps(ipcmem.buffer_of(view)))
        assert found.ptr == buffer.ptr + 4 and np.array_equal(found.copy_to_host(), VALUES.transpose(2, 0, 1)[1:])
    with pytest.raises(ValueError, match="does not view"):
        ipcmem.buffer_of(VALUES)


def address_of(view):
    if isinstance(view, memoryview):
        return ctypes.addressof(ctypes.c_char.from_buffer(view))
    if hasattr(view, "unsafe_buffer_pointer"):
        return view.unsafe_buffer_pointer()
    if hasattr(view, "data_ptr"):
        return view.data_ptr()
    interface = getattr(view, "__cuda_array_interface__", None) or view.__array_interface__
    return interface["data"][0]


def through(module, function):
    return lambda buffer: getattr(pytest.importorskip(module), function)(buffer)


CONSUMERS = {
    "np.from_dlpack": (np.from_dlpack, "host pinned"),
    "np.asarray": (np.asarray, "host pinned"),
    "memoryview": (memoryview, "host pinned"),
    "torch.from_dlpack": (through("torch", "from_dlpack"), "host pinned cuda:0"),
    "cupy.asarray": (through("cupy", "asarray"), "pinned cuda:0"),
    "cupy.from_dlpack": (through("cupy", "from_dlpack"), "cuda:0"),
    "numba.cuda": (through("numba.cuda", "as_cuda_array"), "pinned cuda:0"),
}


@pytest.mark.parametrize(
    ("consumer", "name"),
    [
        pytest.param(consumer, name, marks=[] if name == "host" else [gpu])
        for consumer, (_, names) in CONSUMERS.items()
        for name in names.split()
    ],
)
def test_a_library_takes_a_buffer_without_a_copy_and_keeps_it_alive(client, consumer, name):
    pool = client.pool(name)
    buffer = pool.copy_from(VALUES)
    view = CONSUMERS[consumer][0](buffer)
    assert address_of(view) == buffer.ptr
    del buffer
    churn(pool, VALUES.nbytes)
    assert (view.copy_to_host() if consumer == "numba.cuda" else view).tolist() == VALUES.tolist()
    del view
    wait_until(lambda: pool.stats().used == 0)


@pytest.mark.parametrize("name", ["host", pytest.param("pinned", marks=gpu), pytest.param("cuda:0", marks=gpu)])
def test_jax_takes_a_buffer_without_a_copy_and_keeps_it_alive(client, name):
    """In a process of its own: JAX's threads would break the tests that fork."""
    pytest.importorskip("jaxlib")
    code = """
import sys, jax.dlpack, numpy as np, ipcmem
pool = ipcmem.connect(sys.argv[1]).pool(sys.argv[2])
buffer = pool.copy_from(np.arange(1024, dtype="float32"))
array = jax.dlpack.from_dlpack(buffer)
assert array.unsafe_buffer_pointer() == buffer.ptr
readonly = buffer.as_readonly()
copied = jax.dlpack.from_dlpack(pool.copy_from(readonly))
assert copied.unsafe_buffer_pointer() != buffer.ptr and (copied == array).all()
del buffer, readonly
others = [pool.zeros(4096) for _ in range(80)]
print(int(array.sum()), int(pool.copy_from(array * 2).copy_to_host().sum()))
"""
    done = python(code, client.address, name, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    assert done.stdout.split() == [str(512 * 1023), str(1024 * 1023)]


def test_numba_compiles_for_a_host_buffer(host):
    numba = pytest.importorskip("numba")

    @numba.njit
    def double(values):
        for i in range(len(values)):
            values[i] *= 2

    buffer = host.copy_from(np.arange(5.0))
    double(buffer)
    assert buffer.numpy().tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("dtype", ["bfloat16", "M8[s]", [("a", "i2"), ("b", "f4")]], ids=str)
def test_asarray_takes_dtypes_that_other_protocols_cannot_name(host, dtype):
    buffer = host.zeros(4, dtype)
    assert np.asarray(buffer).dtype == buffer.dtype and np.asarray(buffer).ctypes.data == buffer.ptr


def capsule_name(capsule):
    return repr(capsule).split('"')[1]


def test_dlpack_options(pool):
    buffer = pool.copy_from(VALUES)
    assert buffer.__dlpack_device__() == ((2, 0) if pool.kind == "device" else (1, 0))
    assert capsule_name(buffer.__dlpack__()) == capsule_name(buffer.__dlpack__(max_version=(0, 8))) == "dltensor"
    assert capsule_name(buffer.__dlpack__(max_version=(1, 0))) == "dltensor_versioned"
    for stream in (None, -1, 1, 2):
        buffer.__dlpack__(stream=stream)

    copied = np.from_dlpack(buffer.as_readonly(), device="cpu", copy=True)
    copied += 1
    assert np.array_equal(copied, VALUES + 1) and np.array_equal(buffer.copy_to_host(), VALUES)
    if pool.kind == "device":
        with pytest.raises(BufferError):
            np.from_dlpack(buffer, device="cpu", copy=False)
        with pytest.raises(ValueError, match="stream"):
            buffer.__dlpack__(stream=-2)
        with pytest.raises(TypeError, match="copy_to_host"):
            np.asarray(buffer)
    for refused in (
        lambda: buffer.as_readonly().__dlpack__(),
        lambda: buffer.__dlpack__(dl_device=(10, 0)),
        lambda: buffer.view("S4").__dlpack__(),
        lambda: buffer.view(">f4").__dlpack__(),
    ):
        with pytest.raises(BufferError):
            refused()
    assert hasattr(buffer, "__cuda_array_interface__") == (pool.kind != "host")


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_dlpack_names_the_small_floats(host, torch, name):
    if name != "bfloat16" and torch.__version__ < "2.10":
        pytest.skip("this torch may not know that DLPack code")
    assert torch.from_dlpack(host.zeros(4, name)).dtype == getattr(torch, name)


def test_strided_memory_view_wraps_a_buffer_with_any_stream(pool):
    from cuda.core.utils import StridedMemoryView

    buffer, streams = pool.copy_from(VALUES)[:, 1:], [-1, 0, 1, 2]
    if pool.kind != "host":
        streams.append(int((side := kernels.side_stream()).handle))
        side.sync()
    for stream in streams:
        view = StridedMemoryView.from_any_interface(buffer, stream_ptr=stream)
        assert (view.ptr, view.shape, view.strides, view.dtype) == (buffer.ptr, (4, 5, 8), (48, 8, 1), np.float32)
    assert StridedMemoryView.from_dlpack(buffer.as_readonly(), stream_ptr=-1).readonly


@pytest.mark.parametrize("access", [mmap.ACCESS_READ, mmap.ACCESS_WRITE])
def test_copy_from_takes_an_array_over_an_mmap(pool, tmp_path, access):
    (tmp_path / "data").write_bytes(pattern(2))
    with open(tmp_path / "data", "r+b") as file, mmap.mmap(file.fileno(), 0, access=access) as mapping:
        assert holds(pool.copy_from(np.frombuffer(mapping, "uint8")), 2)
        assert holds(pool.copy_from(mapping), 2)


def test_a_memory_resource_allocates_from_the_pool(pool):
    resource = pool.memory_resource()
    assert (resource.is_host_accessible, resource.is_device_accessible) == (pool.kind != "device", pool.kind != "host")
    stream = None if pool.kind == "host" else kernels.side_stream()
    raw = resource.allocate(4 * KiB, stream=stream)
    if stream is None:
        ctypes.memset(int(raw.handle), 6, raw.size)
    else:
        raw.fill(6, stream=stream)
    buffer = pickle.loads(dumps(ipcmem.buffer_of(raw)))
    raw.close()
    churn(pool)
    assert (buffer.copy_to_host() == 6).all()
    del buffer
    wait_until(lambda: pool.stats().used == 0)


@gpu
@pytest.mark.parametrize("narrow", [False, True])
def test_dlpack_makes_the_consumers_stream_wait(device, torch, narrow):
    stream = kernels.side_stream()
    buffer = device.zeros(4 * KiB, stream=stream if narrow else None)
    assert buffer.torch().sum().item() == 0  # torch's first kernel could wait for ours by accident
    with torch.cuda.stream(consumer := torch.cuda.Stream()):
        torch.zeros(4 * KiB, dtype=torch.uint8, device="cuda").sum()
        kernels.fill_late(buffer, 1, seconds=1, stream=stream)
        total = torch.from_dlpack(buffer).sum()
        assert kernels.is_busy(stream)
    consumer.synchronize()
    assert total.item() == 4 * KiB


@gpu
def test_a_buffer_is_an_argument_of_a_cupy_raw_kernel(gpu_pool, cupy):
    kernel = cupy.RawKernel('extern "C" __global__ void count(int *out) { out[threadIdx.x] = threadIdx.x; }', "count")
    first, second = gpu_pool.zeros(64, "int32"), gpu_pool.zeros(64, "int32")
    kernel((1,), (64,), (cupy.asarray(first),))
    kernel((1,), (64,), (second.cupy(),))
    assert first.copy_to_host().tolist() == second.copy_to_host().tolist() == list(range(64))


class Foreign:
    def __init__(self, **protocol):
        vars(self).update(protocol)


@gpu
@pytest.mark.parametrize("protocol", ["cupy", "torch", "interface", "dlpack"])
@pytest.mark.parametrize("step", [1, 3])
def test_copy_from_waits_for_the_producers_stream(client, cupy, torch, protocol, step):
    from cuda.core import Buffer

    pools = client.pool("cuda:0"), client.pool("host")
    array, stream = cupy.zeros(6000, "uint8"), kernels.side_stream()
    cupy.cuda.Device().synchronize()
    raw = Foreign(cuda_core=lambda: Buffer.from_handle(array.data.ptr, array.nbytes), nbytes=array.nbytes)
    with cupy.cuda.Stream.from_external(stream), torch.cuda.stream(torch.cuda.ExternalStream(int(stream.handle))):
        part = array[::step]
        source = {
            "cupy": part,
            "torch": torch.from_dlpack(part),
            "interface": Foreign(__cuda_array_interface__=part.__cuda_array_interface__),
            "dlpack": Foreign(__dlpack__=part.__dlpack__, __dlpack_device__=part.__dlpack_device__),
        }[protocol]
        for value, pool in enumerate(pools * 2, 1):
            kernels.fill_late(raw, value, seconds=0.1, stream=stream)
            assert pool.copy_from(source).copy_to_host().tolist() == [value] * (6000 // step)
