"""A buffer's memory, described for code that maps it by itself."""

import os
import sys
from collections.abc import Callable
from typing import Any, Self
from uuid import UUID

from ipcmem.backing import mempool
from ipcmem.client.gpu.contexts import active_devices
from ipcmem.client.memory.base_buffer import BaseBuffer, offset_of, reference_of
from ipcmem.client.references.reference import Reference


class AllocationHandle:
    """A descriptor for the segment that holds a buffer, and the buffer's place in it.

    The handle owns `fd` and keeps the buffer alive, until `close()`, the end of a `with` block, or its own end.
    """

    fd: int = -1
    offset: int  # of the buffer's first element, in the segment
    nbytes: int  # of the buffer
    segment_size: int  # the bytes to map
    backing: str  # "memfd": mmap it; "virtual": cuMemImportFromShareableHandle; "mempool": cuda.core
    pool_uuid: UUID
    device_uuid: str | None
    ipc_descriptor: Any  # for "mempool": the segment, as cuda.core's Buffer.from_ipc_descriptor takes it

    def __init__(self, buffer: BaseBuffer) -> None:
        reference = reference_of(buffer)
        reference.wait(float("inf"))
        _, segment, offset, _ = reference.place
        grant, self.fd = reference.session.segments.grant(segment, mapping=False)
        self._reference: Reference | None = reference if grant.pool.kind != "host" else None
        self._buffer: BaseBuffer | None = buffer
        self.offset, self.nbytes = offset + offset_of(buffer), buffer.nbytes
        self.backing, self.pool_uuid, self.device_uuid = (
            grant.pool.backing,
            grant.pool.uuid,
            grant.pool.device,
        )
        self.segment_size = int.from_bytes(grant.descriptor, "big") if self.backing == "virtual" else grant.size
        self.ipc_descriptor = mempool.ipc_descriptor(grant) if self.backing == "mempool" else None
        self._fence_own_mapping()

    def _fence_own_mapping(self) -> None:
        """This process's kernels may reach the bytes through a mapping that we know nothing of."""
        if self._reference is not None and not self._reference.session.dead and (devices := active_devices()):
            self._reference.session.fences.begin(devices[0])
            self._reference.note_beyond_torch()
            self._reference.mapped_by_user = True

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
            self._fence_own_mapping()
            self._reference = self._buffer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.close()

    def __reduce__(self) -> Any:
        raise TypeError("an AllocationHandle's descriptor means nothing in another process: send the buffer")

    def __repr__(self) -> str:
        return f"<ipcmem.AllocationHandle {self.backing} fd {self.fd}: {self.nbytes} bytes at {self.offset}>"
