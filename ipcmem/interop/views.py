"""A buffer's bytes as torch, CuPy and cuda.core objects. Each keeps the buffer alive."""

import functools
import importlib
from typing import Any

from ipcmem import driver
from ipcmem.interop import capsule, dtypes
from ipcmem.interop.dtypes import DType
from ipcmem.interop.foreign import CPU, CUDA, Strided
from ipcmem.ledger.core import View


@functools.cache
def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"this view needs {name}, which is not installed", name=name) from error


@functools.cache
def _torch_recipe(dtype: DType) -> tuple[Any, int, Any]:
    """torch's importer, the DLPack code to give it, and the dtype to view the result as, if any."""
    torch = _library("torch")
    wanted = getattr(torch, dtype.name, None)
    if not isinstance(wanted, torch.dtype) or not dtype.isnative:
        raise TypeError(f"torch has no dtype {dtype}: use view() to see the bytes as another")
    if dtypes.is_extra(dtype) and dtype.name != "bfloat16":  # not every torch knows their DLPack codes
        return torch.from_dlpack, 1, wanted
    return torch.from_dlpack, dtypes.to_dlpack(dtype), None


def to_torch(buffer: View) -> Any:
    importer, code, dtype = _torch_recipe(buffer.dtype)
    if not buffer._contiguous and any(n > 1 and s < 0 for n, s in zip(buffer.shape, buffer.strides, strict=True)):
        raise ValueError(f"torch cannot view negative strides {buffer.strides}: copy the buffer first")
    address, gpu = buffer._before_complete()
    tensor = importer(capsule.pack(buffer, address, (CPU, 0) if gpu < 0 else (CUDA, gpu), code))
    buffer._hold.expose(buffer.readonly)  # last, so that the tensor is made while the GPU works
    return tensor if dtype is None else tensor.view(dtype)


def numpy_to_torch(array: Any) -> Any:
    torch = _library("torch")
    if not dtypes.is_extra(array.dtype):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def to_cupy(array: Strided) -> Any:
    cupy = _library("cupy")
    low, high = array.bounds()
    memory = cupy.cuda.UnownedMemory(low, high - low, array.owner, array.device)
    pointer = cupy.cuda.MemoryPointer(memory, array.address - low)
    return cupy.ndarray(array.shape, array.dtype, pointer, array.strides if array.nbytes else None)


def to_cuda_core(array: Strided) -> Any:
    """A new object each time: its close() would otherwise free the bytes under another caller."""
    if array.nbytes and not array.contiguous:
        raise ValueError(f"a cuda.core Buffer is contiguous, and this one has strides {array.strides}")
    core = _library("cuda.core")
    with driver.context(array.device or 0):
        return core.Buffer.from_handle(array.address, array.nbytes, owner=array.owner)
