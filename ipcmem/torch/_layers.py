"""What each layer of a module holds, whether Python keeps it or TorchScript does."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import inspect
import io
import re
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})

# torch's own bookkeeping. Hooks and submodules stay those of the built layer.
MACHINERY = frozenset({*vars(torch.nn.Module()), "_compiled_call_impl"} - {"training", "_non_persistent_buffers_set"})
_DEEPEST = 6  # an attribute may lead to a logger or a trainer, and from there to the whole program


def tensors_of(module: Any) -> dict[str, Any]:
    """Under every name, tied or not, and with the buffers that a state dict leaves out."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def layers_of(module: Any, prefix: str = "") -> dict[str, Any]:
    """By the prefix of their tensors' names. The wrappers of a trace and of torch.compile are looked through."""
    module = vars(module).get("_actual_script_module", module)
    if "_orig_mod" in module._modules:
        return layers_of(module._modules["_orig_mod"], prefix)
    found = {prefix: module}
    for name, child in module._modules.items():
        if child is not None:
            found |= layers_of(child, f"{prefix}{name}.")
    return found


def complete(module: Any) -> Any:
    """For one that has been unpickled: a quantized convolution leaves out what `Module.__init__` sets."""
    if "_modules" not in vars(module) and not is_script(module):
        kept = dict(vars(module))
        torch.nn.Module.__init__(module)
        vars(module).update(kept)
    for child in module._modules.values():
        if child is not None:
            complete(child)
    return module


def without_wrappers(tensors: dict[str, Any]) -> dict[str, Any]:
    """Under the names that `layers_of` gives."""
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}


def is_script(layer: Any) -> bool:
    return isinstance(layer, torch.jit.ScriptModule)


def _script_slots(compiled: Any) -> dict[str, Any]:
    slots = torch._C._jit_debug_module_iterators(compiled)["named_attributes"]
    children = torch._C.ModuleDict(compiled)
    return {key: value for key, value in slots if not children.contains(key)}


def slots_of(layer: Any) -> dict[str, Any]:
    """All that `write` can change."""
    return _script_slots(layer._c) if is_script(layer) else dict(vars(layer))


def write(layer: Any, slots: dict[str, Any]) -> None:
    """It runs none of the layer's own code."""
    if is_script(layer):
        for key, value in slots.items():
            layer._c.setattr(key, value)
    else:
        vars(layer).update(slots)


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return type(value) in SCALARS or isinstance(value, torch.Tensor)


def holds_tensors(value: Any) -> bool:
    return next(tensors_in(value), None) is not None


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)
    elif isinstance(value, torch.Tensor):
        yield value


def attributes_of(layer: Any) -> dict[str, Any]:
    """Besides parameters and buffers. An object that the layer keeps out of its pickles belongs to its process."""
    if is_script(layer):
        return {k: v for k, v in slots_of(layer).items() if k not in layer._parameters and k not in layer._buffers}
    kept = vars(layer)
    found = {key: value for key, value in kept.items() if key not in MACHINERY}
    if isinstance(layer, torch.fx.GraphModule):
        found.pop("_graph", None)  # `code_of` stands for it
    if objects := [key for key, value in found.items() if not _is_data(value) and not holds_tensors(value)]:
        with contextlib.suppress(Exception):  # a parametrized layer refuses
            if isinstance(state := layer.__getstate__(), dict):
                for key in objects:
                    if state.get(key) is None:
                        del found[key]
    return found


@functools.lru_cache(1024)
def _names_in(cls: type) -> frozenset[object]:
    """Those that it defines, and those that its methods mention."""
    own = [vars(base) for base in cls.__mro__ if base not in torch.nn.Module.__mro__]
    methods = [inspect.unwrap(each) for found in own for each in found.values() if inspect.isfunction(each)]
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    return frozenset().union(*own, *(code.co_names + code.co_consts for code in codes))


def is_read_as_a_setting(layer: Any, key: str) -> bool:
    """Whether an attribute is data that the layer's class knows of, and not just its user's note."""
    return _is_data(vars(layer)[key]) and key in _names_in(layer.__class__)


def class_of(layer: Any) -> tuple[str, str]:
    """Its module and name. A script's classes have another module wherever the script is imported, so it is blank."""
    if is_script(layer):
        return "torch.jit", layer.original_name
    if isinstance(layer, torch.fx.GraphModule):
        return "torch.fx", "GraphModule"
    cls = getattr(type(layer), "cls_to_become", None) or type(layer)  # as a lazy layer will at its first call
    return "" if cls.__module__ in ("__main__", "__mp_main__") else cls.__module__, cls.__name__


def _without_serial_numbers(code: str) -> str:
    """TorchScript numbers its classes and variables anew in each process, and when it loads a file."""
    numbers: dict[str, int] = {}
    return re.sub(
        r'"[^"]*"|(?<![\w.])([a-z_]\w*\d)\b',
        lambda found: f"%{numbers.setdefault(found[1], len(numbers))}" if found[1] else found[0],
        re.sub(r"___torch_mangle_\d+\.", "", code),
    )


def code_of(layer: Any) -> list[Any]:
    """What it runs, where its class does not tell."""
    if is_script(layer):
        methods = [layer._c._get_method(name).code_with_constants for name in sorted(layer._c._method_names())]
        return [(_without_serial_numbers(code), fingerprint(consts, {})) for code, consts in methods]
    if isinstance(layer, torch.fx.GraphModule):
        return [layer.code]
    return list(layer._modules) if isinstance(layer, torch.nn.Sequential | torch.nn.ModuleDict) else []


def _digest(tensor: Any) -> str:
    if tensor.is_meta:
        return "meta"
    dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = dense.cpu().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
    return f"{tuple(tensor.shape)} {hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest()}"


def fingerprint(value: Any, names: dict[int, str]) -> list[str]:
    """What can be compared of a value that does not pickle: its tensors, its code, and the constants bound to that.

    `names` has the module's own tensors and layers, by id. Numbers inside other objects may be counters or ids.
    """
    seen: set[int] = set()

    def walk(value: Any, depth: int, is_constant: bool) -> Iterator[str]:
        if type(value) in SCALARS:
            yield from [repr(value)] if is_constant and value is not None else []
            return
        if id(value) in names:
            yield names[id(value)]
            return
        if depth > _DEEPEST or id(value) in seen or isinstance(value, type | types.ModuleType):
            return
        seen.add(id(value))
        inner: list[Any] = []
        if isinstance(value, torch.Tensor):
            yield _digest(value)
        elif isinstance(value, np.ndarray):
            yield hashlib.sha256(value.tobytes()).hexdigest()
        elif isinstance(value, types.CodeType):
            inner = [value.co_code, *value.co_names, *value.co_consts]
        elif isinstance(value, types.FunctionType) and "<" in value.__qualname__:
            inner = [value.__code__, *(value.__defaults__ or ())]
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is empty
                    inner.append(cell.cell_contents)
        elif isinstance(value, types.MethodType):
            inner = [value.__func__, value.__self__]
        elif isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            inner = [value.__name__]
        elif isinstance(value, functools.partial):
            inner = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, dict | list | tuple):
            inner = list(value.values() if isinstance(value, dict) else value)
            is_constant &= depth == 0 or isinstance(value, tuple)
        else:
            yield from [type(value).__call__.__qualname__] if is_constant and callable(value) else []
            inner = list(getattr(value, "__dict__", {}).values())
            is_constant &= dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
        for each in inner:
            yield from walk(each, depth + 1, is_constant)

    return list(walk(value, 0, True))


def _hollow(compiled: Any, prefix: str, taken: dict[str, dict[str, Any]]) -> Any:
    def emptied(value: Any) -> Any:
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda _: torch.empty(0), value)

    twin = copy.copy(compiled)
    taken[prefix] = {key: value for key, value in _script_slots(compiled).items() if holds_tensors(value)}
    for key, value in taken[prefix].items():
        twin.setattr(key, emptied(value))
    for name, child in torch._C.ModuleDict(compiled).items():
        twin.setattr(name, _hollow(child, f"{prefix}{name}.", taken))
    return twin


def reduce_script(module: Any) -> tuple[Any, ...]:
    """TorchScript does not pickle, and its own format would have a copy of the weights. They go beside it."""
    taken: dict[str, dict[str, Any]] = {}
    return _restore_script, (_hollow(module._c, "", taken).save_to_buffer(), taken)


def _restore_script(saved: bytes, taken: dict[str, dict[str, Any]]) -> Any:
    module = torch.jit.load(io.BytesIO(saved))
    for prefix, layer in layers_of(module).items():
        write(layer, taken[prefix])
    return module
