"""Makes a module that the reader has built compute what the shared one did, or raises and leaves it as it was.

The built module keeps its code: its classes, its hooks, and attributes that do not pickle. Those must match. All else
in each layer is replaced by the shared layer's, and nothing of the built one's is written to, so it can be put back.
"""

import contextlib
import inspect
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ipcmem.interop.torch import is_strided
from ipcmem.torch import _layers, _undoing
from ipcmem.torch._parts import Parts, Pickler, Unpickler

_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")


class Mismatch(Exception):
    """Each argument is one way in which the built module differs."""


class _Outline(NamedTuple):
    """Of one layer. It is stored as a plain tuple."""

    cls: tuple[str, str]
    first_prefix: str  # another, if the layer is in two places
    code: list[Any]
    parameters: list[str]
    buffers: list[str]
    hooks: list[tuple[str, list[str]]]  # the name and the fingerprint of each forward hook
    unpickled: dict[str, list[str]]  # the fingerprint of each attribute that does not pickle


@dataclass
class Contents:
    """Pickles, so that a reader who builds no module pays nothing for them."""

    outlines: bytes  # by prefix
    attributes: bytes  # by prefix and name
    state: bytes | str | None  # the state dict, or why it does not pickle; None if the attributes say it all


def _is_foreign(code: Any) -> bool:
    return not (getattr(getattr(code, "hook", code), "__module__", None) or "").startswith("torch.")


def loading_layers(layers: dict[str, Any]) -> tuple[str, ...]:
    """The prefixes of those with loading code. torch's own sets attributes and nothing more, so it need not run."""
    classes = set(map(type, layers.values()))
    classes = {cls for cls in classes if any(_is_foreign(getattr(cls, name)) for name in _LOADING_METHODS)}
    return tuple(
        prefix
        for prefix, layer in layers.items()
        if type(layer) in classes
        or any(map(_is_foreign, layer._load_state_dict_pre_hooks.values()))
        or any(map(_is_foreign, layer._load_state_dict_post_hooks.values()))
    )


def _names(layers: dict[str, Any], tensors: dict[str, Any]) -> dict[int, str]:
    return {id(each): name for name, each in [*layers.items(), *_layers.without_wrappers(tensors).items()]}


def _hooks(layer: Any, names: dict[int, str]) -> list[tuple[str, list[str]]]:
    hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
    named = [(getattr(hook, "__name__", type(hook).__name__), hook) for hook in hooks]
    return [(name, _layers.fingerprint(hook, names)) for name, hook in named if name != "_infer_parameters"]


def _keys(slots: Any) -> list[str]:
    return [key for key, _ in slots.items()]  # TorchScript's cannot be iterated over


def _take_unpicklable(attributes: dict[str, dict[str, Any]], pickler: Pickler) -> Iterator[tuple[str, str, Any]]:
    tried = set()
    for prefix, found in attributes.items():
        for key, value in list(found.items()):
            try:
                if id(value) not in tried:
                    pickler.dumps(value)
                    tried.add(id(value))
            except Exception:
                yield prefix, key, found.pop(key)


def describe(module: Any, parts: Parts) -> Contents:
    """Adds to `parts` what the contents refer to."""
    layers = _layers.layers_of(module)
    names, pickler = _names(layers, parts.tensors), Pickler(parts, layers)
    attributes = {prefix: _layers.attributes_of(layer) for prefix, layer in layers.items()}
    unpickled: dict[str, dict[str, list[str]]] = {prefix: {} for prefix in layers}
    try:
        pickled = pickler.dumps(attributes)
    except Exception:
        for prefix, key, value in _take_unpicklable(attributes, Pickler(Parts(parts.tensors), layers)):
            unpickled[prefix][key] = _layers.fingerprint(value, names)
        pickled = pickler.dumps(attributes)
    held, in_state = set(pickler.storages), set()

    state: bytes | str | None = None
    if loading_layers(layers):
        try:
            state, in_state = pickler.dumps(module.state_dict()), set(pickler.storages)
        except Exception as error:
            state = str(error)

    if parts.storages:
        weights = {tensor.untyped_storage()._cdata for tensor in parts.tensors.values() if is_strided(tensor)}
        shared = weights | (held & in_state)
        parts.private = {k: "cpu" if data.is_cpu else None for k, data in parts.storages.items() if k not in shared}
    outlines = {
        prefix: tuple(
            _Outline(
                _layers.class_of(layer),
                names[id(layer)],
                _layers.code_of(layer),
                _keys(layer._parameters),
                _keys(layer._buffers),
                _hooks(layer, names),
                unpickled[prefix],
            )
        )
        for prefix, layer in layers.items()
    }
    return Contents(pickle.dumps(outlines), pickled, state)


def _label(prefix: str) -> str:
    return f"layer {prefix[:-1]}" if prefix else "the module"


def _tensor_problems(layers: dict[str, Any], tensors: dict[str, Any], loaders: tuple[str, ...]) -> Iterator[str]:
    """A cache may have grown, or not be there yet. So may anything that has code to load it."""
    own, caches = {}, set()
    for prefix, layer in layers.items():
        resizes = type(layer)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
        own.update({prefix + key: parameter for key, parameter in layer._parameters.items() if parameter is not None})
        for key, buffer in layer._buffers.items():
            own[prefix + key] = buffer
            if buffer is None or resizes or key in layer._non_persistent_buffers_set:
                caches.add(prefix + key)
    fixed = {name: tensor for name, tensor in own.items() if name not in caches and not name.startswith(loaders)}
    yield from (f"{name} is not shared" for name in fixed if name not in tensors)
    yield from (f"{name} is not in the module" for name in tensors if name not in own and not name.startswith(loaders))
    for name, here in fixed.items():
        if name in tensors and not is_lazy(here) and here.shape != tensors[name].shape:
            yield f"{name} has shape {tuple(here.shape)} here and {tuple(tensors[name].shape)} there"


def _layer_problems(layers: dict[str, Any], outlines: dict[str, _Outline]) -> Iterator[str]:
    yield from (f"{_label(prefix)} is not in the module" for prefix in outlines if prefix not in layers)
    places: dict[int, str] = {}
    for prefix, layer in layers.items():
        if (outline := outlines.get(prefix)) is None:
            yield f"{_label(prefix)} is not shared"
            continue
        here, there = _layers.class_of(layer), outline.cls
        if here != there and (here[1] != there[1] or (here[0] and there[0])):
            yield f"{_label(prefix)} is a {'.'.join(here).lstrip('.')} here and a {'.'.join(there).lstrip('.')} there"
        elif _layers.code_of(layer) != outline.code:
            yield f"{_label(prefix)} has other code, constants or order there"
        if outlines[other := places.setdefault(id(layer), prefix)].first_prefix != outline.first_prefix:
            yield f"{_label(prefix)} is {_label(other)} here, and one of its own there"


def _is_setting(layer: Any, key: str) -> bool:
    """Only a declaration tells a setting from a counter, an id or the size of a cache."""
    cls = type(layer)
    if key == "inplace" or (isinstance(layer, torch.nn.modules.lazy.LazyModuleMixin) and not getattr(layer, key)):
        return False
    if key in getattr(cls, "__constants__", ()):
        return True
    return cls.__module__.startswith("torch.nn.modules.") and key in inspect.signature(cls.__init__).parameters


def _setting_problems(prefix: str, layer: Any, attributes: dict[str, Any]) -> Iterator[str]:
    kept = vars(layer)
    for key, there in attributes.items():
        here = kept.get(key, there)
        if here is there or key == "training":
            continue
        if _is_plain(here) and _is_plain(there) and here != there and _is_setting(layer, key):
            yield f"{prefix}{key} is {here!r} here and {there!r} there"


def _is_plain(value: Any) -> bool:
    return type(value) in _layers.SCALARS or (type(value) is tuple and _layers.SCALARS.issuperset(map(type, value)))


def _code_problems(layers: dict[str, Any], outlines: dict[str, _Outline], parts: Parts) -> Iterator[str]:
    """For a module that has been filled. A hook that only the built layer has is the reader's to add."""
    outlines = {prefix: outline for prefix, outline in outlines.items() if outline.hooks or outline.unpickled}
    names = _names(layers, parts.tensors) if outlines else {}
    for prefix, outline in outlines.items():
        layer = layers[prefix]
        own = iter([found for _, found in _hooks(layer, names)])
        for name, wanted in outline.hooks:
            if wanted not in own:
                yield f"{_label(prefix)} lacks the forward hook {name}: add it, or share without it"
        for key, wanted in outline.unpickled.items():
            if hasattr(layer, key) and _layers.fingerprint(getattr(layer, key), names) != wanted:
                yield f"{prefix}{key} differs, and cannot be restored because it does not pickle"


def refuse(problems: Iterable[str]) -> None:
    if found := list(problems):
        raise Mismatch(*found)


def _replace(prefix: str, layer: Any, outline: _Outline, attributes: dict[str, Any], tensors: dict[str, Any]) -> None:
    parameters = {key: tensors.get(prefix + key) for key in outline.parameters}
    buffers = {key: tensors.get(prefix + key) for key in outline.buffers}
    if _layers.is_script(layer):
        _layers.write(layer, attributes | parameters | buffers)
        return
    kept = vars(layer)
    for key in kept.keys() - attributes.keys() - _layers.MACHINERY:
        is_cache = key not in outline.unpickled and _layers.holds_tensors(kept[key])  # of the weights that it had
        if is_cache or _layers.is_read_as_a_setting(layer, key) or key in parameters or key in buffers:
            del kept[key]
    _layers.write(layer, attributes | {"_parameters": parameters, "_buffers": buffers})


def _run_loading_code(module: Any, state: Any, parts: Parts, undo: contextlib.ExitStack) -> None:
    before = [(tensor, tensor.data) for tensor in parts.tensors.values()]
    with torch.no_grad(), _undoing.GuardedWrites(undo):
        # The names have been checked, and `strict` would refuse extra state that a layer only ever gives.
        has_strict = "strict" in inspect.signature(module.load_state_dict).parameters
        module.load_state_dict(state, **({"strict": False} if has_strict else {}))
    for tensor, data in before:
        tensor.data = data  # assigning to `.data` is no operator, so the guard does not see it


class _Match(NamedTuple):
    layers: dict[str, Any]
    outlines: dict[str, _Outline]
    tensors: dict[str, Any]
    loaders: tuple[str, ...]


def check_layers(module: Any, contents: Contents, parts: Parts) -> _Match:
    """The checks that read no tensor. Returns what it has compared."""
    if isinstance(contents.state, str):
        raise Mismatch(f"its state dict could not be pickled ({contents.state})")
    outlines = {prefix: _Outline(*fields) for prefix, fields in pickle.loads(contents.outlines).items()}
    layers, tensors = _layers.layers_of(module), _layers.without_wrappers(parts.tensors)
    loaders = loading_layers(layers)
    refuse([*_tensor_problems(layers, tensors, loaders), *_layer_problems(layers, outlines)])
    return _Match(layers, outlines, tensors, loaders)


def check_update(module: Any, contents: Contents, parts: Parts) -> None:
    """The checks of an update that need no loading code to run. `parts` has the module's own tensors."""
    layers, outlines, _, loaders = check_layers(module, contents, parts)
    refuse(_code_problems(layers, {key: each for key, each in outlines.items() if not key.startswith(loaders)}, parts))


def fill(module: Any, contents: Contents, parts: Parts, writable: bool, is_update: bool = False) -> None:
    """An update is of a module that has matched before, so its settings are restored and not compared."""
    layers, outlines, tensors, loaders = check_layers(module, contents, parts)
    attributes = Unpickler(contents.attributes, parts, layers).load()
    for prefix, layer in layers.items():
        there = attributes[prefix]
        if not is_update and not prefix.startswith(loaders):
            refuse(_setting_problems(prefix, layer, there))
        if there.get("track_running_stats") and there.get("training") and not (writable or layer.training):
            raise Mismatch(
                f"{_label(prefix)} was shared in training mode, and would write to its read-only buffers: "
                "call eval() before sharing it, or pass writable=True"
            )

    with contextlib.ExitStack() as undo:
        _undoing.note_slots(undo, layers.values())
        if loaders:
            _undoing.note_what_loading_code_reaches(undo, layers.values())
        for prefix, layer in layers.items():
            _replace(prefix, layer, outlines[prefix], attributes[prefix], tensors)
        if loaders:
            # It may keep state where no attribute shows it. What it does to the attributes is overwritten again.
            stored = contents.state
            state = Unpickler(stored, parts, layers).load() if isinstance(stored, bytes) else module.state_dict()
            _run_loading_code(module, state, parts, undo)
            refuse(_layer_problems(layers := _layers.layers_of(module), outlines))
            attributes = Unpickler(contents.attributes, parts, layers).load()
            for prefix, layer in layers.items():
                _replace(prefix, layer, outlines[prefix], attributes[prefix], tensors)
        refuse(_code_problems(layers, outlines, parts))
        undo.pop_all()


def fill_with_tensors_alone(module: Any, parts: Parts, writable: bool) -> None:
    """For a value that has nothing else. The module stands in for the shared one, if tensors are all its state."""
    layers, own = _layers.layers_of(module), Parts(_layers.tensors_of(module))
    tensors = _layers.without_wrappers(parts.tensors)
    refuse(_tensor_problems(layers, tensors, ()))
    unknown = [key for key in module.state_dict() if key not in own.tensors]
    pickler = Pickler(Parts(own.tensors), layers)
    for prefix, layer in layers.items():
        for key, value in _layers.attributes_of(layer).items():
            is_recomputed = layer._forward_pre_hooks and {f"{prefix}{key}_orig", f"{prefix}{key}_g"} & tensors.keys()
            with contextlib.suppress(Exception):  # it does not pickle, which leaves it to `fill`
                pickler.dumps(value)
            if pickler.has_other_tensors and not is_recomputed:
                unknown.append(prefix + key)
    refuse(f"{name} was left out by an earlier release, so share it again" for name in unknown)
    contents = describe(module, own)
    own.tensors = {name: tensors.get(name.replace("_orig_mod.", "")) for name in own.tensors} | tensors
    fill(module, contents, own, writable)
