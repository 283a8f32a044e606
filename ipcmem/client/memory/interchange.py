"""A buffer as other libraries ask for it: DLPack and the CUDA array interface."""

from typing import Any

from ipcmem.client.fences.order import Order
from ipcmem.client.gpu.contexts import capture_in_progress, is_capturing
from ipcmem.client.gpu.streams import follow_stream
from ipcmem.client.memory import copying
from ipcmem.client.memory.base_buffer import BaseBuffer, address_of, reference_of
from ipcmem.client.memory.base_pool import info_of, session_of
from ipcmem.client.memory.pool import Pool, named_pool, pool_of
from ipcmem.client.references.fencer import Fencer
from ipcmem.interop import capsule, dtypes
from ipcmem.interop.dlpack import CPU, CUDA, CUDA_HOST
from ipcmem.system import driver

_NO_ORDERING = -1


def dlpack_device(pool: Pool) -> tuple[int, int]:
    """Pinned memory goes as CPU memory: torch and CuPy refuse kDLCUDAHost, and torch sees the pinning anyway."""
    gpu = info_of(pool).device
    return (CPU, 0) if gpu is None else (CUDA, driver.ordinal_of(gpu))


def _precede(order: Order, fencer: Fencer, stream: int, gpu: int) -> None:
    """Makes the consumer's stream wait for the work that this process has queued on the buffer."""
    fencer.watch_if_closed()
    if capture_in_progress() or is_capturing(gpu, stream):
        return
    if fencer.wide:
        order.precede(gpu, stream)
    elif fencer.stream != stream:
        follow_stream(gpu, stream, fencer.device, fencer.stream)


def to_dlpack(
    buffer: BaseBuffer,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    pool = pool_of(reference_of(buffer))
    code, own = dtypes.to_dlpack(buffer.dtype), dlpack_device(pool)
    device = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
    in_place = device == own or (pool.kind == "pinned" and device[0] in (CUDA, CUDA_HOST))
    if not in_place and (device != (CPU, 0) or copy is False):
        raise BufferError(f"a {pool.kind} buffer cannot be viewed on DLPack device {device}")
    if device[0] == CUDA and stream is not None and (not isinstance(stream, int) or stream < _NO_ORDERING):
        raise ValueError(f"stream must be None, -1, 1, 2 or a stream's handle, not {stream!r}")
    copied = bool(copy) or not in_place
    if copied:
        buffer = (pool if in_place else named_pool(session_of(pool), "host")).copy_from(buffer)
    versioned = max_version is not None and max_version[0] >= 1
    if buffer.readonly and not versioned:
        raise BufferError(
            "only DLPack 1.0 and later can say that a buffer is read-only: pass max_version or copy. "
            "To a library that passes neither, such as JAX, give buffer.pool.copy_from(buffer)"
        )
    if device[0] != CUDA:
        return capsule.pack(
            buffer, address_of(buffer) if device[0] == CPU else buffer.ptr, device, code, versioned, copied
        )
    reference = reference_of(buffer)
    earlier_work, order = None if copied else reference.fencer(), reference.session.fences.order_for([reference])
    address = copying.for_kernels(buffer).address
    if earlier_work and stream != _NO_ORDERING:
        _precede(order, earlier_work, stream or driver.LEGACY_STREAM, device[1])
    return capsule.pack(buffer, address, device, code, versioned, copied)


def cuda_array_interface(buffer: BaseBuffer) -> dict[str, Any]:
    reference = reference_of(buffer)
    if pool_of(reference).kind == "host":
        raise AttributeError("a host buffer has no __cuda_array_interface__: a GPU cannot reach it")
    found, dtype, narrow = copying.for_kernels(buffer), buffer.dtype, reference.narrow
    if narrow is not None:
        narrow.watch_if_closed()
    typestr = f"|V{dtype.itemsize}" if dtypes.is_extra(dtype) else dtype.str
    return {
        "version": 3,
        "data": (found.address if buffer.nbytes else 0, buffer.readonly),
        "shape": buffer.shape,
        "strides": None if found.contiguous or not buffer.nbytes else buffer.strides,
        "typestr": typestr,
        "descr": dtype.descr if dtype.names else [("", typestr)],
        "stream": None if narrow is None or narrow.wide else narrow.stream,
    }
