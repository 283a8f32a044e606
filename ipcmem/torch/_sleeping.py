"""Makes a module raise, and not fault, while its weights have no memory."""

import contextlib
import functools
import sys
from typing import Any, NoReturn

import torch

from ipcmem.torch import _layers

_ASLEEP = "this module's Mirror is asleep, so its weights have no memory: call wake() first"

# The properties and methods that read no element, and give no view.
_HARMLESS = {
    *("data_ptr", "device", "dim", "dtype", "element_size", "grad", "grad_fn", "is_complex", "is_contiguous", "is_cpu"),
    *("is_cuda", "is_floating_point", "is_leaf", "is_meta", "itemsize", "layout", "nbytes", "ndim", "numel"),
    *("requires_grad", "shape", "size", "stride", "__hash__", "__len__"),
}


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(_ASLEEP)


def _allow_if_harmless(_cls: type, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    named = function.__self__ if function.__name__ in ("__get__", "__set__") else function
    if getattr(named, "__name__", "") not in _HARMLESS:
        _refuse()
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **(kwargs or {}))


@functools.cache
def _asleep(cls: type) -> type:
    members = {
        "__slots__": (),
        "__torch_function__": classmethod(_allow_if_harmless),
        "__reduce_ex__": _refuse,
        "__deepcopy__": _refuse,
        "__repr__": lambda tensor: f"<sleeping {cls.__name__} of shape {tuple(tensor.shape)}>",
    }
    return type(f"Sleeping{cls.__name__}", (cls,), members)


def _set_classes(layers: list[Any], classes: list[tuple[Any, type]]) -> None:
    """Compiled code checks a weight's class only if the dict that holds it has changed."""
    for tensor, cls in classes:
        tensor.__class__ = cls
    for layer in layers:
        for slots in layer._parameters, layer._buffers:
            if isinstance(slots, dict) and slots:
                slots.update([slots.popitem()])


def bar(module: Any, weights: list[Any]) -> contextlib.ExitStack:
    """Until the result is closed, a call of the module raises, and so does any operation on one of the weights."""
    layers = list(_layers.layers_of(module).values())
    refuse = torch.compiler.disable(_refuse) if "torch._dynamo" in sys.modules else _refuse
    with contextlib.ExitStack() as undo:
        undo.callback(_set_classes, layers, [(tensor, type(tensor)) for tensor in weights])
        _set_classes(layers, [(tensor, _asleep(tensor.__class__)) for tensor in weights])
        for layer in {module, *filter(_layers.is_script, module.modules())}:  # TorchScript does not look at classes
            undo.enter_context(torch.nn.Module.register_forward_pre_hook(layer, refuse, prepend=True))
        return undo.pop_all()
