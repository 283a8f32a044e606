"""Whether another stream may be writing a CUDA tensor. A move on the current stream would lose that write."""

from typing import Any

import torch

from ipcmem.client.gpu.contexts import allocation_at
from ipcmem.client.gpu.streams import is_idle, query_stream
from ipcmem.interop import torch_streams
from ipcmem.interop.torch_streams import Key
from ipcmem.system import driver

_MOST_ALLOCATIONS = 4096

_streams: dict[int, int | None] = {}  # by the driver's number for an allocation, which keeps its stream for life


def _allocated_on(address: int) -> int | None:
    allocation = allocation_at(address)
    if not allocation or allocation not in _streams:
        if len(_streams) > _MOST_ALLOCATIONS:
            _streams.clear()
        segments = torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else ()
        found = (each["stream"] for each in segments if 0 <= address - each["address"] < each["total_size"])
        _streams[allocation] = next((stream or driver.LEGACY_STREAM for stream in found), None)
    return _streams.get(allocation)


def _is_untouched(users: list[Any], stream: int) -> bool:
    """Only the operation that made it has written it, and that ran on this stream.

    A write through `.data` or a raw address is not counted, and that is how parameters are often written.
    """
    for user in users:
        if type(user) is not torch.Tensor or user.is_inference() or user._version:
            return False
    return _allocated_on(users[0].untyped_storage().data_ptr()) == stream


def may_be_written_elsewhere(users: list[Any] | None, current: Key) -> bool:
    """`users` are all the tensors over the storage, or None if they are not all known."""
    # A collective counts as no write, and runs on a stream that we do not know. But it holds its tensors.
    if torch_streams.has_joined_nccl and (users is None or any(user._use_count() > 1 for user in users)):
        return not is_idle()
    others = torch_streams.made_current()
    others.add((current[0], driver.LEGACY_STREAM))
    others.discard(current)
    has_unseen_work = torch_streams.has_unseen_work or torch_streams.is_scripted()
    if not (others or has_unseen_work) or (users is not None and _is_untouched(users, current[1])):
        return False
    return not is_idle() if has_unseen_work else any(query_stream(*key) for key in others)
