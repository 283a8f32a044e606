"""Takes back a load that failed half-way, and keeps a module's own loading code off the shared weights."""

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ipcmem.client.references.reference import locate
from ipcmem.interop.torch import is_strided
from ipcmem.torch import _layers
from ipcmem.torch._ranges import is_in_a_range


def _put_back(kept: Any, contents: Any) -> None:
    kept.clear()
    kept.extend(contents) if isinstance(kept, list) else kept.update(contents)


def _restore_slots(saved: list[tuple[Any, dict[str, Any]]]) -> None:
    for layer, slots in saved:
        if not _layers.is_script(layer):
            vars(layer).clear()
        _layers.write(layer, slots)


def note_slots(undo: contextlib.ExitStack, layers: Iterable[Any]) -> None:
    undo.callback(_restore_slots, [(layer, _layers.slots_of(layer)) for layer in layers])


def note_what_loading_code_reaches(undo: contextlib.ExitStack, layers: Iterable[Any]) -> None:
    """Submodules, hooks, and extra state, which may be kept anywhere."""
    for layer in layers:
        for kept in vars(layer).values():
            if isinstance(kept, dict | list | set):
                undo.callback(_put_back, kept, copy.copy(kept))
        if type(layer).set_extra_state is not torch.nn.Module.set_extra_state:
            with contextlib.suppress(Exception):  # a layer that was never loaded may have none to give
                state = layer.get_extra_state()
                undo.callback(
                    _restore_extra_state, layer, state if _layers.holds_tensors(state) else copy.deepcopy(state)
                )


def _restore_extra_state(layer: Any, state: Any) -> None:
    with contextlib.suppress(Exception), torch.no_grad(), GuardedWrites(contextlib.ExitStack()):
        layer.set_extra_state(state)  # may be the very call that failed


def is_ours(tensor: Any) -> bool:
    """Whether it lies in a pool or in a mirror."""
    return is_strided(tensor) and (locate(tensor.data_ptr()) is not None or is_in_a_range(tensor.data_ptr()))


class GuardedWrites(TorchDispatchMode):  # type: ignore[misc]
    """Drops each write to our memory, which has the right values already. Notes any other in `undo`."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._undo = undo

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def _target(self, tensor: Any) -> Any:
        if is_ours(tensor):
            return tensor.clone()
        self._undo.callback(_restore_values, tensor, tensor.clone())
        return tensor

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.copy_.default and is_ours(args[0]):
            return args[0]  # as for every weight, so it is worth sparing the clone
        args, kwargs = list(args), dict(kwargs or {})
        for place, argument in enumerate(operator._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                if place < len(args):
                    args[place] = tree_map_only(torch.Tensor, self._target, args[place])
                elif argument.name in kwargs:
                    kwargs[argument.name] = tree_map_only(torch.Tensor, self._target, kwargs[argument.name])
        return operator(*args, **kwargs)


def _restore_values(tensor: Any, before: Any) -> None:
    if tensor.shape == before.shape:
        tensor.data.copy_(before)
    else:
        tensor.data = before
