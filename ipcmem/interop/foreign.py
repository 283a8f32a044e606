"""Finds the bytes and the layout of anybody's array."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from ipcmem import driver
from ipcmem.interop import capsule, dtypes
from ipcmem.interop.dtypes import DType

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13  # DLPack's device types


def packed_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(extent, 1)
    return tuple(reversed(strides))


@dataclass(slots=True)
class Strided:
    """An array, on the host or on a GPU."""

    owner: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    device: int | None = None
    stream: int | None = None  # the one on which its pending writes are queued

    @property
    def nbytes(self) -> int:
        size = self.dtype.itemsize
        for extent in self.shape:
            size *= extent
        return size

    @property
    def contiguous(self) -> bool:
        packed = packed_strides(self.shape, self.dtype.itemsize)
        return all(extent <= 1 or a == b for extent, a, b in zip(self.shape, self.strides, packed, strict=True))

    def bounds(self) -> tuple[int, int]:
        """The addresses of its first byte and of the one after its last."""
        low, high = self.address, self.address + self.dtype.itemsize
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if not extent:
                return self.address, self.address
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return low, high

    def numpy(self) -> npt.NDArray[Any]:
        """A host array's elements."""
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        interface = {
            "version": 3,
            "data": (self.address, True),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(self.dtype)


def from_numpy(array: npt.NDArray[Any]) -> Strided:
    return Strided(array, array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)


def is_plain_tensor(tensor: Any) -> bool:
    """Whether it is a strided array, of a type that numpy has, in memory that we can reach."""
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_quantized or tensor.is_nested:
        return False
    return bool(tensor.is_cpu or tensor.is_cuda) and dtypes.of_torch(tensor.dtype) is not None


def from_torch(tensor: Any) -> Strided:
    torch, dtype = sys.modules["torch"], dtypes.of_torch(tensor.dtype)
    if dtype is None or not is_plain_tensor(tensor):
        raise TypeError(f"cannot copy a {tensor.layout} {tensor.dtype} tensor on {tensor.device}")
    tensor = tensor.resolve_conj().resolve_neg()
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    found = Strided(tensor, tensor.data_ptr(), tuple(tensor.shape), strides, dtype)
    if tensor.is_cuda:
        found.device, found.stream = tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream
    return found


def from_cupy(array: Any) -> Strided:
    with array.device:
        stream = sys.modules["cupy"].cuda.get_current_stream().ptr
    return Strided(array, array.data.ptr, array.shape, array.strides, array.dtype, array.device.id, stream)


def _from_dlpack(array: Any, stream_on: Callable[[int], int]) -> Strided:
    kind, ordinal = array.__dlpack_device__()
    if kind not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise TypeError(f"cannot copy from DLPack device type {int(kind)}")
    device = max(int(ordinal), 0) if kind in (CUDA, CUDA_MANAGED) else None
    stream = None if device is None else stream_on(device)
    try:
        owner = array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # a producer from before DLPack 1.0
        owner = array.__dlpack__(stream=stream)
    address, _, dlpack_type, shape, steps = capsule.peek(owner)
    dtype = dtypes.from_dlpack(*dlpack_type)
    size = dtype.itemsize
    strides = packed_strides(shape, size) if steps is None else tuple(step * size for step in steps)
    return Strided(owner, address, shape, strides, dtype, device, stream)


def _from_cuda_interface(array: Any, interface: dict[str, Any]) -> Strided:
    if interface.get("mask") is not None:
        raise TypeError("cannot copy a masked array: a buffer has no mask")
    fields = interface.get("descr") if interface["typestr"][1] == "V" else None
    dtype = dtypes.resolve(fields if fields and fields[0][0] else interface["typestr"])[0]
    address, shape = int(interface["data"][0] or 0), tuple(interface["shape"])
    strides = tuple(interface.get("strides") or packed_strides(shape, dtype.itemsize))
    device = driver.current_device()
    if address:
        with driver.context(device):
            which = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            device = int(driver.call("cuPointerGetAttribute", which, address))
    return Strided(array, address, shape, strides, dtype, device, interface.get("stream"))


def is_instance(obj: object, module: str, name: str) -> bool:
    """Without importing the module: if nobody has, there is no such object."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))


def describe(array: Any, stream_on: Callable[[int], int]) -> Strided:
    """`stream_on` gives our stream on a GPU, which a DLPack producer makes wait for its writes."""
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise TypeError("cannot copy a masked array: a buffer has no mask, so pass array.filled()")
    if isinstance(array, np.ndarray | np.generic):
        return from_numpy(np.asarray(array))
    if is_instance(array, "torch", "Tensor"):
        return from_torch(array)
    if is_instance(array, "cupy", "ndarray"):
        return from_cupy(array)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return _from_dlpack(array, stream_on)
    if interface := getattr(array, "__cuda_array_interface__", None):
        return _from_cuda_interface(array, interface)
    found = np.asarray(memoryview(array) if isinstance(array, bytes) else array)
    if isinstance(array, str) or (found.dtype.hasobject and not found.ndim):
        raise TypeError(f"cannot copy from a {type(array).__name__}: it is neither an array nor a buffer")
    return from_numpy(found)


def compacted(array: Strided) -> Strided:
    """The same elements in C order, if the array's own library can gather them on the GPU."""
    if array.device is None or array.contiguous:
        return array
    if array.stream is not None:  # the library gathers on this thread's stream, which may be another
        with driver.context(array.device):
            driver.call("cuStreamSynchronize", array.stream)
    if is_instance(array.owner, "torch", "Tensor"):
        return from_torch(array.owner.detach().contiguous())
    if is_instance(array.owner, "cupy", "ndarray"):
        with array.owner.device:
            return from_cupy(array.owner.copy(order="C"))
    return array


def stream_handle(stream: Any) -> int:
    """The driver's handle for a torch, CuPy, Numba or cuda.core stream, or for a bare handle."""
    if hasattr(stream, "__cuda_stream__"):
        found = stream.__cuda_stream__
        return int((found() if callable(found) else found)[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle).__name__ == "CUstream" or (type(handle) is int and handle >= 0):
        return int(handle)
    raise TypeError(f"stream must be a torch, CuPy or cuda.core stream, or a stream's handle, not {stream!r}")
