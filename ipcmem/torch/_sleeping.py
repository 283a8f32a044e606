"""Makes a module raise, and not fault, while its weights have no memory."""

import functools
import sys
from typing import Any, NoReturn

import torch

from ipcmem.torch import _layers

_ASLEEP = "this module's Mirror is asleep, so its weights have no memory: call wake() first"
_HOOK = -1  # torch numbers hooks from 0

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
        "_class_when_awake": cls,
        "__torch_function__": classmethod(_allow_if_harmless),
        "__reduce_ex__": _refuse,
        "__deepcopy__": _refuse,
        "__repr__": lambda tensor: f"<sleeping {cls.__name__} of shape {tuple(tensor.shape)}>",
    }
    return type(f"Sleeping{cls.__name__}", (cls,), members)


def set_barred(module: Any, weights: list[Any], is_barred: bool) -> None:
    """Barred, a call of the module raises, and so does any operation on one of the weights.

    If Ctrl-C cuts it short, the next call mends that.
    """
    for tensor in weights:
        awake: type = getattr(type(tensor), "_class_when_awake", type(tensor))
        if is_barred and type(tensor) is awake:
            torch.autograd.graph.increment_version(tensor)  # so that a pending backward pass raises too
        tensor.__class__ = _asleep(awake) if is_barred else awake
    # Compiled code checks a weight's class only if the dict that holds it has changed. Ctrl-C cannot split this change.
    for layer in _layers.layers_of(module).values():
        for slots in layer._parameters, layer._buffers:
            if isinstance(slots, dict) and slots:
                slots.update(map(type(slots).popitem, [slots]))
    refuse = torch.compiler.disable(_refuse) if "torch._dynamo" in sys.modules else _refuse
    for layer in {module, *filter(_layers.is_script, module.modules())}:  # TorchScript does not look at classes
        layer._forward_pre_hooks.pop(_HOOK, None)
        if is_barred:
            layer._forward_pre_hooks[_HOOK] = refuse
            layer._forward_pre_hooks.move_to_end(_HOOK, last=False)
