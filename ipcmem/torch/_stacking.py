"""torch's default collate, with the tensors that it makes in memory of our choice."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils.data._utils import collate as theirs

from ipcmem.client import Pool
from ipcmem.client.memory.base_buffer import reference_of, tensor_of
from ipcmem.client.references.reference import Reference
from ipcmem.interop.torch import is_plain_tensor

# Not forever: the batch that the loop waits for could be the one that waits for the others' memory.
ROOM_SECONDS = 60.0

Allocate: TypeAlias = Callable[[Sequence[int], Any], Any]  # from a shape and a dtype to a tensor in C order

_FROM_NUMBERS = (theirs.collate_int_fn, theirs.collate_float_fn, theirs.collate_numpy_scalar_fn)


class Blocks:
    """Those that one batch takes from a pool. Nobody else has them, so they travel without a copy."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.taken: set[Reference] = set()

    def tensor(self, shape: Sequence[int], dtype: Any) -> Any:
        buffer = self.pool.empty(tuple(shape), dtype, timeout=ROOM_SECONDS)
        reference_of(buffer).is_value = True
        self.taken.add(reference_of(buffer))
        return tensor_of(buffer)


def pinned_tensor(shape: Sequence[int], dtype: Any) -> Any:
    """From torch's own allocator, which alone can resize it."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def collate_into(allocate: Allocate, samples: Any, *, in_worker: bool) -> Any:
    """Only torch's own entries in the map are replaced, so whatever the program has registered still runs."""

    def replace(function: Any) -> Any:
        if function is theirs.collate_tensor_fn:
            return functools.partial(_stack, allocate, in_worker)
        if function in _FROM_NUMBERS and not in_worker:
            return lambda batch, **options: _moved(allocate, function(batch, **options))
        return function

    functions = {cls: replace(function) for cls, function in theirs.default_collate_fn_map.items()}
    return theirs.collate(samples, collate_fn_map=functions)


def _is_plain(obj: Any) -> bool:
    return type(obj) is torch.Tensor and obj.is_cpu and not obj.requires_grad and is_plain_tensor(obj)


def _stack(allocate: Allocate, in_worker: bool, batch: Any, *, collate_fn_map: Any = None) -> Any:
    """torch decides every case whose result is not known beforehand, and so raises its own errors."""
    first, dtype = batch[0], batch[0].dtype
    alike = all(type(each) is torch.Tensor and each.dtype is dtype and not each.requires_grad for each in batch)
    if alike and _is_plain(first) and first.numel() and (in_worker or _stacks_in_c_order(first)):
        out = allocate((len(batch), *first.shape), dtype)
        with contextlib.suppress(RuntimeError):  # quicker than comparing every sample's shape, layout and device
            return torch.stack(batch, 0, out=out)
    stacked = theirs.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    return stacked if in_worker else _moved(allocate, stacked)  # a worker's is copied when it is sent


def _stacks_in_c_order(sample: Any) -> bool:
    """Outside a worker, torch keeps a channels-last format that all samples have."""
    return bool(sample.ndim < 4 or (sample.is_contiguous() and sample.stride(1) > 1))


def _moved(allocate: Allocate, made: Any) -> Any:
    """For a tensor that torch has just made, which has no gaps and no other user."""
    if not _is_plain(made) or not made.numel():
        return made
    moved = allocate(made.shape, made.dtype)
    return moved.as_strided_(made.shape, made.stride()).copy_(made)
