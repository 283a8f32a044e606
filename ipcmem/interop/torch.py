"""torch tensors."""

import contextlib
import ctypes
import functools
import operator
import sys
from typing import Any

import numpy as np

from ipcmem.interop import dtypes, libraries
from ipcmem.interop.dtypes import DType
from ipcmem.interop.strided import Strided
from ipcmem.system import driver


def is_strided(tensor: Any) -> bool:
    """Whether it is a strided array in memory that we can reach."""
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_quantized or tensor.is_nested:
        return False
    return bool(tensor.is_cpu or tensor.is_cuda)


def is_plain_tensor(tensor: Any) -> bool:
    """Whether it is also of a type that numpy has."""
    return is_strided(tensor) and dtypes.of_torch(tensor.dtype) is not None


def require_storage(tensor: Any, verb: str) -> Any:
    """That of a strided tensor. Raises unless it has memory, which a wrapper around others only pretends to."""
    with contextlib.suppress(RuntimeError):
        storage = tensor.untyped_storage()
        if storage.device == tensor.device and (storage.data_ptr() or not storage.nbytes()):
            return storage
    raise TypeError(
        f"cannot {verb} a {type(tensor).__name__} that has no memory of its own: "
        "pass the plain tensors inside it, such as a DTensor's to_local()"
    )


def stretch_of(tensor: Any) -> int:
    """In elements, from its first to the one after its last. It must have some."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def require_elements(tensor: Any, verb: str) -> None:
    """A storage can be freed or shrunk under its views, as FSDP does."""
    size = require_storage(tensor, verb).nbytes()
    if tensor.numel() and (tensor.storage_offset() + stretch_of(tensor)) * tensor.element_size() > size:
        raise ValueError(
            f"cannot {verb} a tensor of shape {tuple(tensor.shape)} whose storage has only {size} bytes left"
        )


def describe(tensor: Any) -> Strided:
    torch, dtype = libraries.load("torch"), dtypes.of_torch(tensor.dtype)
    if dtype is None or not is_plain_tensor(tensor):
        raise TypeError(f"cannot copy a {tensor.layout} {tensor.dtype} tensor on {tensor.device}")
    require_elements(tensor, "copy")
    tensor = tensor.resolve_conj().resolve_neg()
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    found = Strided(tensor, tensor.data_ptr(), tuple(tensor.shape), strides, dtype)
    if tensor.is_cuda:
        found.device, found.stream = tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream
    return found


def current_stream(gpu: int) -> int:
    """This thread's. It never starts CUDA."""
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        return sys.modules["torch._C"]._cuda_getCurrentRawStream(gpu) or driver.LEGACY_STREAM
    return driver.LEGACY_STREAM


def tensors_over(storage: Any) -> int:
    count = getattr(sys.modules["torch"]._C, "_storage_Use_Count", _read_use_count)
    return int(count(storage._cdata)) - 1


def _read_use_count(address: int) -> int:
    """CPU builds up to 2.7 do not tell it. In all of those it is the first field, after the virtual table."""
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


def storage_under(array: Any) -> Any:
    """That of a tensor, or of one that a numpy array views; or None."""
    while isinstance(array, np.ndarray):
        array = array.base
    if libraries.is_instance(array, "torch", "Tensor") and is_strided(array):
        return array.untyped_storage()
    return array if libraries.is_instance(array, "torch", "UntypedStorage") else None


@functools.cache
def recipe(dtype: DType) -> tuple[int, Any]:
    """The DLPack code to give torch for a dtype, and the dtype to view the result as, if any."""
    torch = libraries.load("torch")
    wanted = getattr(torch, dtype.name, None)
    if not isinstance(wanted, torch.dtype) or not dtype.isnative:
        raise TypeError(f"torch has no dtype {dtype}: use view() to see the bytes as another")
    if dtypes.is_extra(dtype) and dtype.name != "bfloat16":  # not every torch knows their DLPack codes
        return 1, wanted
    return dtypes.to_dlpack(dtype), None


@functools.cache
def _stream_to_record(handle: int, gpu: int) -> Any:
    """None unless torch uses its own allocator: cudaMallocAsync frees in stream order, and refuses foreign memory."""
    cuda = sys.modules["torch"].cuda
    return cuda.ExternalStream(handle, gpu) if cuda.get_allocator_backend() == "native" else None


def record_stream(source: Any, handle: int, gpu: int) -> None:
    """If the source is a tensor, torch will not unmap its memory under the work now queued on that stream."""
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.Tensor) and (stream := _stream_to_record(handle, gpu)) is not None:
        source.record_stream(stream)


def from_numpy(array: Any) -> Any:
    torch = libraries.load("torch")
    if not dtypes.is_extra(array.dtype):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def bytes_of(storage: Any) -> Any:
    """An untyped storage as a tensor."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def reduce_storage(storage: Any) -> Any:
    """A storage travels as a tensor over all of it, and so stays the storage of the tensors beside it."""
    if isinstance(storage, sys.modules["torch"].TypedStorage):
        return _restore_typed_storage, (storage._untyped_storage, storage.dtype)
    return (_restore_storage, (bytes_of(storage),)) if storage.device.type in ("cpu", "cuda") else NotImplemented


def _restore_storage(tensor: Any) -> Any:
    storage, start = tensor.untyped_storage(), tensor.storage_offset()
    return storage if storage.nbytes() == len(tensor) else storage[start : start + len(tensor)]


def _restore_typed_storage(storage: Any, dtype: Any) -> Any:
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def reduce_special(array: Any) -> Any:
    """For a tensor that is more than its elements."""
    if not is_strided(array):
        rebuild, arguments, *rest = array.__reduce_ex__(5)
        return (_restore_sparse, (rebuild, arguments), *rest) if "sparse" in str(array.layout) else NotImplemented
    torch = sys.modules["torch"]
    is_bare = type(array) is torch.Tensor and not array.requires_grad and not array.__dict__
    if is_bare and dtypes.of_torch(array.dtype) is None:  # numpy has none, so it goes as integers
        return torch.Tensor.view, (array.view(getattr(torch, f"int{8 * array.element_size()}")), array.dtype)
    if is_bare and (array.is_conj() or array.is_neg()):  # resolving it would be work on torch's current stream
        flip = operator.methodcaller("conj" if array.is_conj() else "_neg_view")
        return flip, (flip(array),)
    with torch._C.DisableTorchFunctionSubclass():
        return (
            _restore_tensor,
            (array.detach(), type(array), array.requires_grad),
            array.__dict__ or None,
            None,
            None,
            _set_attributes,
        )


def _restore_tensor(tensor: Any, cls: type, requires_grad: bool) -> Any:
    return sys.modules["torch"].Tensor._make_subclass(cls, tensor, requires_grad)


def rebuild_tensor(storage: Any, *arguments: Any) -> Any:
    """In place of torch's for its newer dtypes, which is pickled with an untyped storage and needs a typed one."""
    torch = sys.modules["torch"]
    return torch._utils._rebuild_tensor_v3(_restore_typed_storage(storage, torch.uint8), *arguments)


def _restore_sparse(rebuild: Any, arguments: tuple[Any, ...]) -> Any:
    """torch lists each sparse tensor that it rebuilds, for a check that only torch.load runs. That would keep it."""
    tensor = rebuild(*arguments)
    listed = getattr(sys.modules["torch._utils"], "_sparse_tensors_to_validate", [])
    listed[:] = [other for other in listed if other is not tensor]
    return tensor


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)
