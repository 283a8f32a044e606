"""Device memory from CUDA's virtual memory calls. Making and exporting it needs no context."""

import contextlib
from typing import Any

from ipcmem.backing.base import Backing, Memory, Region
from ipcmem.errors import IpcMemError
from ipcmem.protocol import SegmentGrant
from ipcmem.system import driver


def _properties(ordinal: int) -> Any:
    cu = driver.api()
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    properties.requestedHandleTypes = _posix_fd()
    # NCCL cannot register other memory with a network card.
    properties.allocFlags.gpuDirectRDMACapable = driver.attribute("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED", ordinal)
    return properties


def _posix_fd() -> Any:
    return driver.api().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def whole_granules(size: int, ordinal: int) -> int:
    minimum = driver.api().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    granule = int(driver.call("cuMemGetAllocationGranularity", _properties(ordinal), minimum))
    return -(-size // granule) * granule


def access(ordinal: int, readonly: bool = False) -> Any:
    cu = driver.api()
    description = cu.CUmemAccessDesc()
    description.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    description.location.id = ordinal
    description.flags = getattr(cu.CUmemAccess_flags, f"CU_MEM_ACCESS_FLAGS_PROT_{'READ' if readonly else 'READWRITE'}")
    return description


def new_handle(size: int, ordinal: int) -> Any:
    return driver.call("cuMemCreate", size, _properties(ordinal), 0)


def map_handle(handle: Any, address: int, size: int, ordinal: int, readonly: bool, undo: contextlib.ExitStack) -> None:
    """At addresses that are reserved. It releases the handle, since the mapping alone keeps the memory."""
    try:
        driver.call("cuMemMap", address, size, 0, handle, 0)
        undo.callback(driver.call, "cuMemUnmap", address, size)
    finally:
        driver.call("cuMemRelease", handle)
    driver.call("cuMemSetAccess", address, size, [access(ordinal, readonly)], 1)
    for peer in driver.peers_of(ordinal):
        with contextlib.suppress(IpcMemError):  # a GPU has only so many peers, and this one may be full
            driver.call("cuMemSetAccess", address, size, [access(peer, readonly)], 1)


class Virtual(Backing):
    def check(self) -> None:
        needed = "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED", "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED"
        driver.require(self.ordinal, *needed)

    def create(self, size: int) -> Memory:
        size = whole_granules(size, self.ordinal)
        handle = new_handle(size, self.ordinal)
        try:
            fd = int(driver.call("cuMemExportToShareableHandle", handle, _posix_fd(), 0))
        finally:
            driver.call("cuMemRelease", handle)  # the descriptor alone keeps the memory
        return self.adopt(fd, size, size.to_bytes(8, "big"), False)

    @staticmethod
    def map(segment: SegmentGrant, fd: int, readonly: bool) -> Region:
        ordinal = driver.ordinal_of(str(segment.pool.device))
        size = int.from_bytes(segment.descriptor, "big")
        with driver.context(ordinal), contextlib.ExitStack() as undo:
            address = int(driver.call("cuMemAddressReserve", size, 0, 0, 0))
            undo.callback(driver.call, "cuMemAddressFree", address, size)
            handle = driver.call("cuMemImportFromShareableHandle", fd, _posix_fd())
            map_handle(handle, address, size, ordinal, readonly, undo)
            steps = undo.pop_all()

        def unmap() -> None:
            with driver.context(ordinal):
                steps.close()

        return Region(address, unmap, ordinal)
