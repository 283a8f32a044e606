"""A module's weights, once in memory for any number of processes."""

import functools
import io
import pickle
import weakref
from typing import Any

import torch

from ipcmem.client import Buffer, Client, Pool, Shared, native


def _tensors(module: Any) -> dict[str, Any]:
    """Under every name, tied or not, and with the buffers that a state dict leaves out."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


class _SkeletonPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: dict[str, Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self.handles: dict[int, object] = {}  # whose tickets would serve only one reader

    def persistent_id(self, obj: object) -> str | int | None:
        if isinstance(obj, Buffer | Shared | native.Reference):
            self.handles[id(obj)] = obj
            return id(obj)
        return self._names.get(id(obj))


class _SkeletonUnpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, parts: dict[Any, Any]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._parts = parts

    def persistent_load(self, name: str | int) -> Any:
        return self._parts[name]


class _FlattenUnlessShared:
    """Stands in for an RNN's `flatten_parameters`, which would swap the shared weights for a private copy."""

    def __init__(self, rnn: Any) -> None:
        self._rnn = weakref.ref(rnn)

    def __call__(self) -> None:
        rnn = self._rnn()
        if rnn is not None and not any(native.locate(weight.data_ptr()) for weight in rnn.parameters()):
            type(rnn).flatten_parameters(rnn)

    def __reduce__(self) -> Any:
        rnn: Any = self._rnn()
        return functools.partial, (type(rnn).flatten_parameters, rnn)


def _keep_shared(module: Any) -> Any:
    for rnn in module.modules():
        if isinstance(rnn, torch.nn.RNNBase):
            rnn.flatten_parameters = _FlattenUnlessShared(rnn)
    return module


def stored_form(module: Any) -> dict[str, Any]:
    """What `load_module` expects to find in the store."""
    tensors = _tensors(module)
    if meta := [key for key, tensor in tensors.items() if tensor.is_meta]:
        raise ValueError(f"{meta[0]} is on the meta device, so it has no values to share")
    skeleton: bytes | str
    pickler = _SkeletonPickler(file := io.BytesIO(), tensors)
    try:
        pickler.dump(module)
        skeleton = file.getvalue()
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        skeleton = str(error)  # its weights can still be loaded into a module that the reader builds
    return {"tensors": tensors, "skeleton": skeleton} | ({"handles": pickler.handles} if pickler.handles else {})


def share_module(
    client: Client,
    name: str,
    module: Any,
    *,
    pool: Pool | str | None = None,
    timeout: float | None = 0,
    stream: object = None,
) -> int:
    """Copies a module's parameters and buffers into `client.store[name]`, and returns the value's version.

    They stay on their device unless `pool` says otherwise. The module itself is left as it is.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"share_module takes a torch.nn.Module, not a {type(module).__name__}")
    return client.store.put(name, stored_form(module), pool=pool, timeout=timeout, stream=stream)


def load_module(
    client: Client, name: str, module: Any = None, *, timeout: float | None = 0, writable: bool = False
) -> Any:
    """The module that was shared under that name, with no copy of its weights. Waits `timeout` for the name.

    Pass `module`, perhaps built on the meta device, to put the weights into that instead. The weights are
    mapped read-only unless `writable`: an in-place operation on them crashes this process, not the others.
    """
    shared = client.store.wait(name, timeout, writable=writable)
    if not isinstance(shared, dict) or shared.keys() - {"handles"} != {"tensors", "skeleton"}:
        raise TypeError(f'"{name}" was not stored by share_module')
    tensors, skeleton = shared["tensors"], shared["skeleton"]
    if module is None:
        if isinstance(skeleton, str):
            raise TypeError(f'"{name}" could not be pickled ({skeleton}): build the module, and pass it in')
        return _keep_shared(_SkeletonUnpickler(skeleton, tensors | shared.get("handles", {})).load())

    own = _tensors(module)
    problems = [f"{key} is not shared" for key in own if key not in tensors]
    problems += [f"{key} is not in the module" for key in tensors if key not in own]
    problems += [
        f"{key} has shape {tuple(own[key].shape)} here and {tuple(tensor.shape)} there"
        for key, tensor in tensors.items()
        if key in own and own[key].shape != tensor.shape
    ]
    if problems:
        raise ValueError(f'the module does not match "{name}": {"; ".join(problems[:5])}')
    for key, tensor in tensors.items():
        path, _, attribute = key.rpartition(".")
        setattr(module.get_submodule(path), attribute, tensor)
    return _keep_shared(module)
