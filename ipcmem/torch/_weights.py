"""A mirror's own tensors: laying them out in one range of addresses, and copying into them."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import torch

from ipcmem.client.memory.uploads import upload
from ipcmem.client.objects.parts import aligned
from ipcmem.client.references.reference import locate
from ipcmem.interop.torch import current_stream, stretch_of
from ipcmem.torch._ranges import DeviceRange, HostRange, Range

_WORTH_A_LAUNCH = 1 << 19  # elements; torch's copy of many tensors at once is a third slower for each byte

Pair: TypeAlias = tuple[Any, Any]  # a tensor of the mirror's, and what to copy into it


def _is_plain(tensor: Any) -> bool:
    """Whether it is elements at strides, which a sparse or quantized one, or a wrapper around others, is not."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


class _Slot(NamedTuple):
    original: Any
    layout: Any  # a tensor with the offset and the strides that its twin gets
    dtype: Any


def _slot(tensor: Any, dtype: Any) -> _Slot:
    """One whose elements are not simply its bytes gets memory of its own."""
    is_expanded = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    is_apart = is_expanded or tensor.is_conj() or tensor.is_neg()
    return _Slot(tensor, torch.empty(tensor.shape, device="meta") if is_apart else tensor, dtype)


def _bounds(slots: list[_Slot]) -> tuple[int, int]:
    """Of tensors over one storage, in bytes."""
    low = min(layout.storage_offset() * dtype.itemsize for _, layout, dtype in slots)
    high = max((layout.storage_offset() + stretch_of(layout)) * dtype.itemsize for _, layout, dtype in slots)
    return low - low % max(slot.dtype.itemsize for slot in slots), high


def _like(original: Any, data: Any) -> Any:
    if type(data) is not type(original):
        data = torch.Tensor._make_subclass(type(original), data)
    vars(data).update(vars(original) | vars(data))
    return data.requires_grad_(original.requires_grad and (data.is_floating_point() or data.is_complex()))


def make_twins(originals: dict[str, Any], dtypes: dict[str, Any], device: Any) -> tuple[Range, dict[str, Any]]:
    """Tensors with the shapes and strides of these, and no values yet, in a new range. Those that were tied still are.

    One that is not plain gets its memory from torch instead.
    """
    twins: dict[int, Any] = {}
    groups: dict[Any, list[_Slot]] = {}
    for name, tensor in {id(tensor): (name, tensor) for name, tensor in originals.items()}.values():
        dtype = dtypes.get(name, tensor.dtype)
        if _is_plain(tensor) and tensor.numel():
            slot, cast = _slot(tensor, dtype), None if dtype == tensor.dtype else (tensor.dtype, dtype)
            groups.setdefault((slot.layout.untyped_storage()._cdata, cast), []).append(slot)
        elif tensor.is_meta:
            twins[id(tensor)] = _like(tensor, torch.empty_like(tensor, dtype=dtype, device=device))
        else:
            twins[id(tensor)] = _like(tensor, tensor.detach().to(device, dtype, copy=True))

    bounds = [_bounds(slots) for slots in groups.values()]
    size = max(sum(aligned(high - low) for low, high in bounds), 1)
    memory = HostRange(size) if device.type == "cpu" else DeviceRange(size, device.index)
    memory.fill()
    whole, start = memory.storage(), 0
    for slots, (low, high) in zip(groups.values(), bounds, strict=True):
        storage = whole[start : start + high - low]  # one of their own, or `torch.save` would take the whole range
        start += aligned(high - low)  # as torch's allocator does too, so that libraries choose the same kernels
        for original, layout, dtype in slots:
            place = layout.storage_offset() - low // dtype.itemsize, layout.shape, layout.stride()
            twins[id(original)] = _like(original, torch.empty(0, dtype=dtype, device=device).set_(storage, *place))
    return memory, {name: twins[id(tensor)] for name, tensor in originals.items()}


def address_of(tensor: Any) -> int:
    """0 for one that has no place in a range."""
    return int(tensor.data_ptr()) if _is_plain(tensor) else 0


def identity_of(tensor: Any) -> object:
    """The same for two views of one weight, also on the meta device."""
    if not isinstance(tensor, torch.Tensor) or not _is_plain(tensor):
        return id(tensor)
    place = tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()
    return *place, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def overlaps(tensors: dict[str, Any]) -> dict[str, str]:
    """For each that begins within an earlier one, the name of that."""
    found, first, end = {}, "", 0
    for address, name in sorted(((address_of(each), name) for name, each in tensors.items()), key=lambda pair: pair[0]):
        if address < end:
            found[name] = first
        if address and (last := address + stretch_of(tensors[name]) * tensors[name].itemsize) > end:
            first, end = name, last
    return found


def tie_between(one: Any, other: Any) -> object:
    """The same for two pairs of tensors that have the same elements in common."""
    distance, strides = (address_of(one) - address_of(other)) / one.itemsize, (one.stride(), other.stride())
    return "equal" if (distance, one.shape, strides[0]) == (0, other.shape, strides[1]) else (distance, strides)


def exchange(left: Any, right: Any) -> None:
    """Each object gets the other's memory, so that whatever refers to a weight still does."""
    if left.is_meta or right.is_meta or left.is_inference() or right.is_inference():
        torch._C._swap_tensor_impl(left, right)
    else:
        left.grad, left.data, right.data = None, right.data, left.data


def _is_same_range(target: Any, source: Any) -> bool:
    """Whether a copy of the bytes as they lie would do."""
    if not (_is_plain(target) and _is_plain(source)) or source.is_conj() or source.is_neg():
        return False
    return bool(
        target.dtype == source.dtype and target.stride() == source.stride() and stretch_of(target) == target.numel()
    )


def copy_all(pairs: Iterable[Pair], device: Any) -> None:
    """As `load_state_dict` would, on the current stream. It waits only for host memory that is not pinned."""
    pageable, is_on_host = [], device.type == "cpu"
    small: dict[Any, list[Pair]] = {}  # by dtypes, since some releases of torch take the first pair's for all
    for target, source in pairs:
        if is_on_host or (not source.is_cpu and source.numel() >= _WORTH_A_LAUNCH):
            target.copy_(source)
        elif not source.is_cpu:
            small.setdefault((target.dtype, source.dtype), []).append((target, source))
        # `expose` pins a segment at its first use, while the GPU copies from those before it.
        elif (found := locate(address_of(source))) and found[0].expose(True).device_address:
            target.copy_(source, non_blocking=True)
        elif source.numel() and _is_same_range(target, source):
            pageable.append((target.data_ptr(), source.data_ptr(), source.nbytes))
            torch.autograd.graph.increment_version(target)
        else:
            target.copy_(source)
    for alike in small.values():
        torch._foreach_copy_(*zip(*alike, strict=True))
    if pageable:
        upload(device.index, current_stream(device.index), pageable)
