"""Moves bytes into and out of buffers. Every function here returns only when its copy is complete."""

import dataclasses
import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from ipcmem import driver
from ipcmem.client.native import Buffer
from ipcmem.errors import CudaUnavailable
from ipcmem.interop import foreign, numpy
from ipcmem.interop.strided import Strided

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


def source(array: Any) -> Strided:
    """Anything that can be copied from, once it is safe to read on its `stream`."""
    if not isinstance(array, Buffer):
        return foreign.compacted(foreign.describe(array, own_stream))
    array._reference.wait(float("inf"))
    array._reference.session.fences.finish(array._reference)
    return strided(array)


def _transfer(target: int, origin: int, size: int, gpu: int, stream: int | None) -> None:
    stream = own_stream(gpu) if stream is None else stream
    with driver.context(gpu):
        driver.call("cuMemcpyAsync", target, origin, size, stream)
        driver.call("cuStreamSynchronize", stream)


def _on_host(array: Strided) -> npt.NDArray[Any]:
    if array.device is None or not array.nbytes:
        return array.numpy()
    low, high = array.bounds()
    span = numpy.describe(np.empty(high - low, np.uint8))
    _transfer(span.address, low, high - low, array.device, array.stream)
    return dataclasses.replace(array, owner=span, address=span.address + array.address - low).numpy()


def to_host(array: Strided) -> npt.NDArray[Any]:
    result = np.empty(array.shape, array.dtype)
    fill_host(result, array)
    return result


def fill_host(target: npt.NDArray[Any], array: Strided) -> None:
    if array.device is not None and array.nbytes and array.contiguous:
        _transfer(numpy.describe(target).address, array.address, array.nbytes, array.device, array.stream)
    elif array.dtype.names and array.nbytes:  # numpy would copy field by field, and leave the padding as it was
        np.copyto(target.view(f"V{target.itemsize}"), _on_host(array).view(f"V{target.itemsize}"), casting="no")
    else:
        np.copyto(target, _on_host(array), casting="no")


def fill(buffer: Buffer, array: Strided) -> None:
    """Copies an array into a contiguous buffer of the same shape and dtype."""
    if not buffer.nbytes:
        return
    gpu = buffer._reference.expose(False).device
    if gpu < 0:
        fill_host(buffer.numpy(), array)
        return
    if array.device not in (None, gpu) or not array.contiguous:
        array = numpy.describe(to_host(array))
    _transfer(buffer.ptr, array.address, buffer.nbytes, gpu, array.stream)


def clear(buffer: Buffer) -> None:
    if not buffer.nbytes:
        return
    gpu = buffer._reference.expose(False).device
    if gpu < 0:
        buffer._reinterpreted("uint8", buffer.nbytes).numpy().fill(0)
        return
    with driver.context(gpu):
        driver.call("cuMemsetD8Async", buffer.ptr, 0, buffer.nbytes, own_stream(gpu))
        driver.call("cuStreamSynchronize", own_stream(gpu))
