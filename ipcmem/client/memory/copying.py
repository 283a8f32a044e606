"""Moves bytes into and out of buffers. Every copy here is complete on return; `copier` has the others."""

import functools
from importlib import resources
from typing import Any

import numpy as np
import numpy.typing as npt

from ipcmem.client.fences.order import CAPTURING, Order
from ipcmem.client.gpu import own_streams
from ipcmem.client.gpu.contexts import is_page_locked
from ipcmem.client.gpu.streams import is_idle, load_if_idle
from ipcmem.client.memory.base_buffer import BaseBuffer, address_of, make_buffer, reference_of
from ipcmem.client.memory.copies import Copy, gather
from ipcmem.client.memory.uploads import upload
from ipcmem.client.session.session import Session
from ipcmem.errors import CudaUnavailable, IpcMemError
from ipcmem.interop import foreign, numpy, torch
from ipcmem.interop.libraries import is_instance
from ipcmem.interop.strided import Strided, packed_strides
from ipcmem.system import driver

_kernels: dict[int, int] = {}  # by GPU


def strided(buffer: BaseBuffer) -> Strided:
    device = reference_of(buffer).expose(buffer.readonly).device
    return Strided(
        buffer, address_of(buffer), buffer.shape, buffer.strides, buffer.dtype, None if device < 0 else device
    )


def for_kernels(buffer: BaseBuffer) -> Strided:
    """A device or pinned buffer at the address where kernels find it. Starts CUDA if need be."""
    found, reference = strided(buffer), reference_of(buffer)
    mapping = reference.expose(buffer.readonly)
    if mapping.kind == "host":
        raise TypeError('a GPU cannot reach a host buffer: allocate from "pinned" or "cuda:N"')
    if found.device is None:
        found.device = driver.current_device()
        driver.primary_context(found.device)
        if not reference.expose(buffer.readonly).device_address:
            raise CudaUnavailable("the driver would not pin this buffer's segment, so kernels cannot reach it")
        found.address += mapping.device_address - mapping.address
    reference.note_beyond_torch()
    return found


def source(session: Session, array: Any, named: Order | None = None) -> Strided:
    """Anything that can be copied from, once it is safe to read on its `stream`."""
    if isinstance(array, BaseBuffer):
        reference = reference_of(array)
        reference.wait(float("inf"))
        if named is None or reference.narrow:
            reference.session.fences.wait(reference.session.fences.cover([reference], is_sent=False))
        if named is not None and reference.fencer():
            named.finish()
        return strided(array)
    order = named or session.fences.order_for([], [array])
    if is_instance(array, "torch", "Tensor") and is_lazy_on_streams(array):
        order.finish()  # first, since torch resolves it on its current stream
        return torch.describe(array)
    found = foreign.describe(array, order.free_stream)
    if found.device is not None or (found.nbytes and is_page_locked(found.address)):
        order.finish()
    if found.device is not None and found.owner is array and foreign.has_current_stream(array):
        found.stream = order.source_stream(found.device, array)
    return found


def is_lazy_on_streams(tensor: Any) -> bool:
    """Whether torch has yet to conjugate or negate it, and GPU work may be writing it."""
    return bool(tensor.is_conj() or tensor.is_neg()) and (tensor.is_cuda or is_page_locked(tensor.data_ptr()))


@functools.cache
def _compiled(gpu: int) -> bytes | None:
    """Unlike loading, compiling waits for no kernel. None where the driver may not compile."""
    code = resources.files(__package__).joinpath("copy.ptx").read_bytes() + b"\0"
    try:
        return driver.compile_ptx(gpu, code)
    except IpcMemError:
        return None


def kernel(gpu: int, may_wait: bool = False) -> int:
    """That of copy.ptx, or 0. As with any kernel, loading it waits for the work that the GPU has."""
    if gpu not in _kernels and (may_wait or is_idle()):
        if (image := _compiled(gpu)) is None:
            return _kernels.setdefault(gpu, 0)
        with driver.context(gpu):
            if module := driver.call("cuModuleLoadData", image) if may_wait else load_if_idle(gpu, image):
                _kernels.setdefault(gpu, int(driver.call("cuModuleGetFunction", module, b"copy_arrays")))
    return _kernels.get(gpu, 0)


def _free_stream(gpu: int, order: Order | None) -> int:
    return own_streams.free(gpu) if order is None else order.free_stream(gpu)


def _download(target: int, array: Strided, gpu: int, stream: int) -> None:
    if array.contiguous:
        driver.call("cuMemcpyAsync", target, array.address, array.nbytes, stream)
        return
    packed = int(driver.call("cuMemAllocAsync", array.nbytes, stream))
    try:
        gather(kernel(gpu), stream, packed, array)
        driver.call("cuMemcpyAsync", target, packed, array.nbytes, stream)
    finally:
        driver.call("cuMemFreeAsync", packed, stream)


def pack(target: int, target_gpu: int, array: Strided, order: Order | None = None) -> None:
    """Copies an array's elements, in C order, to an address on a GPU, or for -1 on the host."""
    if not array.nbytes:
        return
    if target_gpu >= 0 and array.device != target_gpu and not (array.device is None and array.contiguous):
        array = numpy.describe(to_host(array, order))
    gpu = target_gpu if array.device is None else array.device
    if gpu < 0:
        # As plain bytes: numpy would copy a structured dtype field by field, and leave its padding as it was.
        into = Strided(None, target, array.shape, packed_strides(array.shape, array.dtype.itemsize), array.dtype)
        np.copyto(into.elements(), array.elements())
        return
    stream = _free_stream(gpu, order) if array.stream is None else array.stream
    with driver.context(gpu):
        if stream > driver.PER_THREAD_STREAM and driver.call("cuStreamIsCapturing", stream):
            raise RuntimeError(CAPTURING)
        if array.device is None:
            return upload(gpu, stream, [(target, array.address, array.nbytes)])
        try:
            if target_gpu < 0:
                _download(target, array, gpu, stream)
            elif array.contiguous:
                driver.call("cuMemcpyAsync", target, array.address, array.nbytes, stream)
            else:
                gather(kernel(gpu), stream, target, array)
        finally:  # after Ctrl-C the target is dropped, and its fence may not cover this stream
            driver.call("cuStreamSynchronize", stream)


def to_host(array: Strided, order: Order | None = None) -> npt.NDArray[Any]:
    result = np.empty(array.shape, array.dtype)
    pack(numpy.describe(result).address, -1, array, order)
    return result


def fill(buffer: BaseBuffer, array: Strided, order: Order | None = None) -> None:
    """Copies an array into a contiguous buffer of the same shape and dtype."""
    if buffer.nbytes:
        pack(address_of(buffer), reference_of(buffer).expose(False).device, array, order)


def copy_on_gpus(copies: list[Copy]) -> None:
    """Each within one GPU, of bytes that no work is writing, so they follow no stream."""
    for gpu in {copy.device for copy in copies}:
        stream = own_streams.free(gpu)
        with driver.context(gpu):
            try:
                for copy in copies:
                    if copy.device == gpu:
                        driver.call("cuMemcpyAsync", copy.target, copy.source, copy.nbytes, stream)
            finally:
                driver.call("cuStreamSynchronize", stream)


def _array_of(copy: Copy) -> Strided:
    dtype = np.dtype(f"V{copy.itemsize or 1}")
    return Strided(copy.owner, copy.source, copy.shape or (copy.nbytes,), copy.strides or (1,), dtype)


def pack_on_host(copy: Copy) -> None:
    pack(copy.target, -1, _array_of(copy))


def copy_and_wait(order: Order, copies: list[Copy]) -> None:
    """What `copier` leaves: from the host to a GPU, strided on the host, between GPUs, or beside a capture."""
    uploads: dict[int, list[tuple[int, int, int]]] = {}
    if any(copy.device >= 0 for copy in copies):
        order.finish()
    for copy in copies:
        if copy.device < 0 and copy.shape is None:
            uploads.setdefault(copy.target_device, []).append((copy.target, copy.source, copy.nbytes))
            continue
        array = _array_of(copy)
        if copy.device >= 0:
            array.device, array.stream = copy.device, order.source_stream(copy.device, copy.owner)
        pack(copy.target, copy.target_device, array, order)
    for gpu, batch in uploads.items():
        upload(gpu, order.free_stream(gpu), batch)


def clear(buffer: BaseBuffer, order: Order | None = None) -> None:
    if not buffer.nbytes:
        return
    gpu = reference_of(buffer).expose(False).device
    if gpu < 0:
        make_buffer(reference_of(buffer), buffer.nbytes, "uint8").numpy().fill(0)
        return
    stream = _free_stream(gpu, order)
    with driver.context(gpu):
        try:
            driver.call("cuMemsetD8Async", address_of(buffer), 0, buffer.nbytes, stream)
        finally:
            driver.call("cuStreamSynchronize", stream)
