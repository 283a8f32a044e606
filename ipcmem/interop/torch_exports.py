"""Which of torch's storages another library has been given the address of."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ipcmem.interop import capsule

listeners: list[Callable[[Any], None]] = []  # each gets the storage


def is_exported(storage: Any) -> bool:
    return "is_exported" in vars(storage)  # torch keeps the Python object for as long as the storage lives


def _note(tensor: Any) -> None:
    storage = tensor.untyped_storage()
    storage.is_exported = True
    for listener in listeners:
        listener(storage)


def _noting(export: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(export)
    def export_and_note(data: Any, *arguments: Any, **options: Any) -> Any:
        exported = export(data, *arguments, **options)
        if not options.get("copy"):
            _note(data)
        return exported

    return export_and_note


def _note_earlier(torch: Any, existing: list[Any]) -> None:
    """Those that other libraries' GPU arrays point into."""
    classes = {
        cls for cls in set(map(type, existing)) if any("__cuda_array_interface__" in vars(c) for c in cls.__mro__)
    }
    arrays, addresses = [obj for obj in existing if type(obj) in classes], []
    for array in arrays:
        with contextlib.suppress(Exception):  # it is not on a GPU, or has been deleted
            if not isinstance(array, torch.Tensor):
                addresses.append(array.__cuda_array_interface__["data"][0])
    for tensor in arrays if addresses else ():
        with contextlib.suppress(RuntimeError):  # it has no storage
            if isinstance(tensor, torch.Tensor):
                start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
                if any(start <= address < start + size for address in addresses):
                    _note(tensor)


def watch(torch: Any, existing: list[Any]) -> None:
    for name in {"_to_dlpack", "_to_dlpack_versioned"} & set(vars(torch._C)):
        setattr(torch._C, name, _noting(getattr(torch._C, name)))
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = torch._C._to_dlpack
    torch.Tensor.__cuda_array_interface__ = property(_noting(torch.Tensor.__cuda_array_interface__.fget))
    capsule.watch_exchange(torch.Tensor, _note)
    _note_earlier(torch, existing)
