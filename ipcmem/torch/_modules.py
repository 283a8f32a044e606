"""A module's weights, once in memory for any number of processes."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ipcmem.client import Client, Pool
from ipcmem.torch import _filling
from ipcmem.torch._layers import complete, layers_of, tensors_of
from ipcmem.torch._parts import Parts, Pickler, Unpickler
from ipcmem.torch._undoing import is_ours

_OPTIONAL_KEYS = {"handles", "storages", "private", "contents"}  # values of earlier releases have at most the first


class Stored(NamedTuple):
    parts: Parts
    skeleton: bytes | str  # the module's pickle, or why it has none
    contents: _filling.Contents | None


class _FlattenUnlessShared:
    """Stands in for an RNN's `flatten_parameters`, which would swap the shared weights for a private copy."""

    def __init__(self, rnn: Any) -> None:
        self._rnn = weakref.ref(rnn)

    def __call__(self) -> None:
        rnn = self._rnn()
        if rnn is not None and not any(map(is_ours, rnn.parameters())):
            type(rnn).flatten_parameters(rnn)

    def __reduce__(self) -> Any:
        rnn: Any = self._rnn()
        return functools.partial, (type(rnn).flatten_parameters, rnn)


def keep_weights(module: Any) -> Any:
    for rnn in layers_of(module).values():
        if isinstance(rnn, torch.nn.RNNBase):
            rnn.flatten_parameters = _FlattenUnlessShared(rnn)
    return module


def stored_form(module: Any) -> dict[str, Any]:
    """What `load_module` expects to find in the store. "tensors" has every parameter and buffer by name."""
    parts = Parts(tensors_of(module))
    for key, tensor in parts.tensors.items():
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{key} is lazy, so it has no values to share until the module has been called")
        if tensor.is_meta:
            raise ValueError(f"{key} is on the meta device, so it has no values to share")
    skeleton: bytes | str
    try:
        skeleton = Pickler(parts).dumps(module)
    except Exception as error:
        skeleton = str(error)  # it can still be loaded into a module that the reader builds
    contents = _filling.describe(module, parts)
    return vars(parts) | {"skeleton": skeleton, "contents": vars(contents)}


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

    Pass `module`, perhaps built on the meta device, to load into that instead. It then computes what the shared one
    did, in the same mode; or the call raises and leaves it as it was. The weights are mapped read-only unless
    `writable`: an in-place operation on them crashes this process, not the others.
    """
    if module is not None and not isinstance(module, torch.nn.Module):
        raise TypeError(f"load_module loads into a torch.nn.Module, not a {type(module).__name__}")
    stored = read_stored(client.store.wait(name, timeout, writable=writable))
    if stored is None:
        raise TypeError(f'"{name}" was not stored by share_module')
    with refusing(name):
        return build(name, stored, module, writable)


def read_stored(value: Any) -> Stored | None:
    """None if it is not what `stored_form` gives."""
    if not isinstance(value, dict) or value.keys() - _OPTIONAL_KEYS != {"tensors", "skeleton"}:
        return None
    skeleton, contents = value.pop("skeleton"), value.pop("contents", None)
    return Stored(Parts(**value), skeleton, contents and _filling.Contents(**contents))


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except _filling.Mismatch as mismatch:
        raise ValueError(f'the module does not match "{name}": {"; ".join(mismatch.args[:5])}') from None


def build(name: str, stored: Stored, module: Any, writable: bool, is_update: bool = False) -> Any:
    """The stored module on the tensors of its parts, or `module` once it is the same."""
    parts, skeleton, contents = stored
    if module is None:
        if isinstance(skeleton, str):
            raise TypeError(f'"{name}" could not be pickled ({skeleton}): build the module, and pass it in')
        return keep_weights(complete(Unpickler(skeleton, parts, {}).load()))
    if contents is None and isinstance(skeleton, bytes):
        contents = _filling.describe(
            keep_weights(complete(Unpickler(skeleton, parts, layers_of(module)).load())), parts
        )
    if contents is not None:
        _filling.fill(module, contents, parts, writable, is_update)
    else:
        if module.training:
            warnings.warn(f'"{name}" was stored without its mode, so the module stays in training mode', stacklevel=3)
        _filling.fill_with_tensors_alone(module, parts, writable)
    return keep_weights(module)
