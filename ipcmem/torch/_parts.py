"""Pickles that refer to a module's memory, which is stored once beside them.

Stored values outlive a release, so each persistent id keeps its meaning:

    a name                      that parameter or buffer
    a number                    a handle
    ("detached", name)          that parameter or buffer, as a state dict has it
    ("layer", prefix)           that layer of the module which is being filled
    ("storage", key, dtype)     the bytes of any other tensor
"""

import io
import pickle
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ipcmem.client import Buffer, Shared
from ipcmem.client.references.reference import Reference
from ipcmem.interop.torch import bytes_of, is_strided
from ipcmem.torch import _layers


@dataclass
class Parts:
    tensors: dict[str, Any]
    handles: dict[int, object] = field(default_factory=dict)  # whose tickets would serve only one reader
    storages: dict[int, Any] = field(default_factory=dict)  # as tensors of bytes
    # The storages of which each reader gets a copy, since a forward pass may write to them: where it goes, or None
    # for wherever the weights are.
    private: dict[int, str | None] = field(default_factory=dict)


def _view(tensor: Any) -> tuple[Any, ...] | None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not is_strided(tensor) or not tensor.numel():
        return None
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


class Pickler(pickle.Pickler):
    """It adds to `parts`. With `layers`, it refers to those too."""

    def __init__(self, parts: Parts, layers: dict[str, Any] | None = None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._parts, self._is_whole = parts, layers is None
        self._ids: dict[int, Any] = {id(tensor): name for name, tensor in parts.tensors.items()}
        self._ids |= {id(layer): ("layer", prefix) for prefix, layer in (layers or {}).items()}
        self._views: dict[Any, str] | None = None
        self.storages: dict[int, Any] = {}  # those in the last pickle
        self.has_other_tensors = False  # in the last pickle

    def dumps(self, obj: object) -> bytes:
        self._file.seek(0)
        self._file.truncate()
        self.clear_memo()
        self.storages, self.has_other_tensors = {}, False
        self.dump(obj)
        self._parts.storages |= self.storages
        return self._file.getvalue()

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in _layers.SCALARS:
            return None
        if id(obj) in self._ids:
            return self._ids[id(obj)]
        if isinstance(obj, Buffer | Shared | Reference):
            self._parts.handles[id(obj)] = obj
            return id(obj)
        if isinstance(obj, torch.Tensor):
            return self._tensor_id(obj)
        if isinstance(obj, torch.TypedStorage):
            return self._storage_id(obj._untyped_storage, obj.dtype)
        return self._storage_id(obj, None) if isinstance(obj, torch.UntypedStorage) else None

    def _tensor_id(self, tensor: Any) -> Any:
        if type(tensor) is torch.Tensor and not tensor.requires_grad and (view := _view(tensor)):
            if self._views is None:
                self._views = {_view(whole): name for name, whole in self._parts.tensors.items()}
            if view in self._views:
                return "detached", self._views[view]
        self.has_other_tensors = True
        return None

    def _storage_id(self, storage: Any, dtype: Any) -> Any:
        if storage.device.type not in ("cpu", "cuda") or not storage.nbytes():
            return None
        self.storages[storage._cdata] = bytes_of(storage)
        return "storage", storage._cdata, dtype

    def reducer_override(self, obj: Any) -> Any:
        if not self._is_whole and type(obj) in (object, RemovableHandle):
            raise pickle.PicklingError("a copy of a sentinel, or of a hook's handle, would mean nothing")
        return _layers.reduce_script(obj) if _layers.is_script(obj) else NotImplemented


class Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, parts: Parts, layers: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._parts, self._layers = parts, layers
        self._storages: dict[int, Any] = {}

    def persistent_load(self, key: Any) -> Any:
        match key:
            case str():
                return self._parts.tensors[key]
            case int():
                return self._parts.handles[key]
            case "detached", name:
                return self._parts.tensors[name].detach()
            case "layer", prefix:
                return self._layers[prefix]
            case "storage", number, dtype:
                storage = self._storage(number)
                return (
                    storage if dtype is None else torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
                )
        raise pickle.UnpicklingError(f"a later release of ipcmem stored this module, with a part {key!r}")

    def _storage(self, key: int) -> Any:
        if key not in self._storages:
            data = self._parts.storages[key]
            if key in self._parts.private:
                data = data.to(self._parts.private[key] or data.device, copy=True)
            storage, start = data.untyped_storage(), data.storage_offset()
            self._storages[key] = storage if storage.nbytes() == len(data) else storage[start : start + len(data)]
        return self._storages[key]

    def find_class(self, module: str, name: str) -> Any:
        """What the sharer's script defined, the reader may have imported along with its layers."""
        if module in ("__main__", "__mp_main__"):
            for home in dict.fromkeys(type(layer).__module__ for layer in self._layers.values()):
                if not home.startswith("torch.") and hasattr(sys.modules.get(home), name.partition(".")[0]):
                    return super().find_class(home, name)
        return super().find_class(module, name)
