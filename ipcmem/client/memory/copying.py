"""Moves bytes into and out of buffers. Every copy here is complete on return; copying.pxi has the others."""

import contextlib
import functools
import time
from importlib import resources
from typing import Any

import numpy as np
import numpy.typing as npt

from ipcmem import driver
from ipcmem.client import native
from ipcmem.client.native import Buffer
from ipcmem.client.session.session import Session
from ipcmem.errors import CudaUnavailable, IpcMemError
from ipcmem.interop import foreign, numpy
from ipcmem.interop.strided import Strided, packed_strides

_IDLE_SECONDS = 200e-6  # for an idle GPU to pass an event

own_stream = functools.cache(driver.new_stream)


def strided(buffer: Buffer) -> Strided:
    device = buffer._reference.expose(buffer.readonly).device
    return Strided(buffer, buffer.ptr, buffer.shape, buffer.strides, buffer.dtype, None if device < 0 else device)


def for_kernels(buffer: Buffer) -> Strided:
    """A device or pinned buffer at the address where kernels find it. Starts CUDA if need be."""
    found = strided(buffer)
    mapping = buffer._reference.expose(buffer.readonly)
    if mapping.kind == "host":
        raise TypeError('a GPU cannot reach a host buffer: allocate from "pinned" or "cuda:N"')
    if found.device is None:
        found.device = driver.current_device()
        driver.primary_context(found.device)
        if not buffer._reference.expose(buffer.readonly).device_address:
            raise CudaUnavailable("the driver would not pin this buffer's segment, so kernels cannot reach it")
        found.address += mapping.device_address - mapping.address
    return found


def source(session: Session, array: Any) -> Strided:
    """Anything that can be copied from, once it is safe to read on its `stream`."""
    if not isinstance(array, Buffer):
        found = foreign.describe(array, own_stream)
        if found.device is not None and found.stream is None:  # a CUDA array interface that names none
            follow_all_work(session, found.device, own_stream(found.device))
        return found
    array._reference.wait(float("inf"))
    array._reference.session.fences.finish(array._reference)
    return strided(array)


@functools.cache
def kernel(gpu: int) -> int:
    """The kernel of copy.ptx. As with any kernel, loading it waits for the work that the GPU has."""
    code = resources.files(__package__).joinpath("copy.ptx").read_bytes()
    with driver.context(gpu):
        return int(driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", code + b"\0"), b"copy_arrays"))


def kernel_if_idle(gpu: int) -> int:
    """0 if loading the kernel would wait, or fails."""
    if native.capture_in_progress():
        return 0
    with contextlib.suppress(IpcMemError), driver.context(gpu), driver.event() as event:
        driver.call("cuCtxRecordEvent", driver.primary_context(gpu), event)
        until = time.monotonic() + _IDLE_SECONDS
        while (busy := driver.api().cuEventQuery(event)[0]) and time.monotonic() < until:
            pass
        return 0 if busy else kernel(gpu)
    return 0


def new_copier(session: Session, gpu: int) -> native.Copier:
    """It shares the fences' stream where it can, which spares each copy a wait between two streams."""
    fencer, context = session.fences.wide(gpu), int(driver.primary_context(gpu))
    stream = fencer.stream if fencer.context == context else driver.new_stream(gpu)
    with driver.context(gpu):
        return native.Copier(gpu, context, stream, int(driver.new_event()))


def _download(target: int, array: Strided, gpu: int, stream: int) -> None:
    if array.contiguous:
        driver.call("cuMemcpyAsync", target, array.address, array.nbytes, stream)
        return
    packed = int(driver.call("cuMemAllocAsync", array.nbytes, stream))
    try:
        native.gather(kernel(gpu), stream, packed, array)
        driver.call("cuMemcpyAsync", target, packed, array.nbytes, stream)
    finally:
        driver.call("cuMemFreeAsync", packed, stream)


def pack(target: int, target_gpu: int, array: Strided) -> None:
    """Copies an array's elements, in C order, to an address on a GPU, or for -1 on the host."""
    if not array.nbytes:
        return
    if target_gpu >= 0 and array.device != target_gpu and not (array.device is None and array.contiguous):
        array = numpy.describe(to_host(array))
    gpu = target_gpu if array.device is None else array.device
    if gpu < 0:
        # As plain bytes: numpy would copy a structured dtype field by field, and leave its padding as it was.
        into = Strided(None, target, array.shape, packed_strides(array.shape, array.dtype.itemsize), array.dtype)
        np.copyto(into.elements(), array.elements())
        return
    stream = own_stream(gpu) if array.stream is None else array.stream
    with driver.context(gpu):
        if stream > driver.PER_THREAD_STREAM and driver.call("cuStreamIsCapturing", stream):
            raise RuntimeError("cannot copy a GPU array from a stream that is capturing a graph: end the capture first")
        try:
            if target_gpu < 0:
                _download(target, array, gpu, stream)
            elif array.contiguous:
                driver.call("cuMemcpyAsync", target, array.address, array.nbytes, stream)
            else:
                native.gather(kernel(gpu), stream, target, array)
        finally:  # after Ctrl-C the target is dropped, and its fence may not cover this stream
            driver.call("cuStreamSynchronize", stream)


def to_host(array: Strided) -> npt.NDArray[Any]:
    result = np.empty(array.shape, array.dtype)
    pack(numpy.describe(result).address, -1, array)
    return result


def fill(buffer: Buffer, array: Strided) -> None:
    """Copies an array into a contiguous buffer of the same shape and dtype."""
    if buffer.nbytes:
        pack(buffer.ptr, buffer._reference.expose(False).device, array)


def _upload(gpu: int, copies: list[native.Copy]) -> None:
    with driver.context(gpu):
        try:
            for copy in copies:
                driver.call("cuMemcpyAsync", copy.target, copy.source, copy.nbytes, own_stream(gpu))
        finally:
            driver.call("cuStreamSynchronize", own_stream(gpu))


def copy_and_wait(session: Session, copies: list[native.Copy]) -> None:
    """What the native half leaves: from the host to a GPU, strided on the host, between GPUs, or beside a capture."""
    uploads: dict[int, list[native.Copy]] = {}
    for copy in copies:
        if copy.device < 0 and copy.shape is None:
            uploads.setdefault(copy.target_device, []).append(copy)
            continue
        dtype = np.dtype(f"V{copy.itemsize or 1}")
        array = Strided(copy.owner, copy.source, copy.shape or (copy.nbytes,), copy.strides or (1,), dtype)
        if copy.device >= 0:
            array.device, array.stream = copy.device, own_stream(copy.device)
            if native.capture_in_progress():  # then only the library's current stream can be followed
                array.stream = foreign.describe(copy.owner, own_stream).stream
            else:
                follow_all_work(session, copy.device, array.stream)
        pack(copy.target, copy.target_device, array)
    for gpu, batch in uploads.items():
        _upload(gpu, batch)


def follow_all_work(session: Session, gpu: int, stream: int) -> None:
    fencer = session.fences.wide(gpu)
    with driver.context(gpu):
        fencer.order(stream)


def clear(buffer: Buffer) -> None:
    if not buffer.nbytes:
        return
    gpu = buffer._reference.expose(False).device
    if gpu < 0:
        buffer._reinterpreted("uint8", buffer.nbytes).numpy().fill(0)
        return
    with driver.context(gpu):
        try:
            driver.call("cuMemsetD8Async", buffer.ptr, 0, buffer.nbytes, own_stream(gpu))
        finally:
            driver.call("cuStreamSynchronize", own_stream(gpu))
