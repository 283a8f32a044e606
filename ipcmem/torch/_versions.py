"""The two forms in which a mirror finds a model in the store, and how each gets into its module."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ipcmem.interop.torch import is_strided
from ipcmem.torch import _filling, _layers, _modules
from ipcmem.torch._parts import Parts
from ipcmem.torch._replica import Replica, StateKey, state_keys
from ipcmem.torch._weights import address_of, copy_all, identity_of, tie_between


class Version(ABC):
    """It keeps the stored value's memory."""

    def __init__(self, name: str, number: int) -> None:
        self.name, self.number = name, number
        self.sources: dict[str, Any] = {}  # by the weight's name
        self.kept: dict[str, Any] = {}  # on the host, the values of the weights that the stored value lacks

    @abstractmethod
    def replicate(self, module: Any, device: Any) -> Replica:
        """For the first version. If it raises, the module is as it was."""

    @abstractmethod
    def succeed(self, former: "Version", replica: Replica) -> None:
        """For a later one, ahead of `load`. Raises Mismatch, and changes nothing in the replica."""

    @abstractmethod
    def _load_the_rest(self, replica: Replica) -> None: ...

    def load(self, replica: Replica, is_blank: bool) -> None:
        for sources in (self.kept, self.sources) if is_blank else (self.sources,):
            # Of tied weights the last counts, as in `load_state_dict`.
            pairs = {replica.first_names[name]: (replica.weights[name], each) for name, each in sources.items()}
            copy_all(pairs.values(), replica.device)
        self._load_the_rest(replica)


def _shape_problems(weights: Mapping[str, Any], sources: dict[str, Any]) -> Iterator[str]:
    for name, source in sources.items():
        if name not in weights:
            yield f"{name} is not in the module"
        elif not isinstance(source, torch.Tensor) or source.is_meta:
            yield f"{name} is a tensor here, and has no values there"
        elif source.shape != weights[name].shape:
            yield f"{name} has shape {tuple(weights[name].shape)} here and {tuple(source.shape)} there"


def _modes(module: Any) -> dict[str, bool]:
    return {} if module is None else {prefix: layer.training for prefix, layer in _layers.layers_of(module).items()}


def _can_be_kept(own: Any, twin: Any) -> bool:
    """Whether a parameter can take its twin's memory, so that an optimizer that has it trains the mirror."""
    is_alike = isinstance(own, torch.nn.Parameter) and type(own) is type(twin) and own.layout is torch.strided
    return is_alike and bool(address_of(twin)) and own.shape == twin.shape


def _check_attributes(module: Any, weights: dict[str, Any]) -> None:
    """A state dict has no values for a tensor in an attribute, and a view there would not move with its weight."""
    objects = set(map(id, weights.values()))
    storages = {each.untyped_storage()._cdata for each in weights.values() if is_strided(each)}
    for prefix, layer in _layers.layers_of(module).items():
        hooks = layer._forward_pre_hooks.values()  # those of weight_norm, spectral_norm and prune compute an attribute
        computed = {getattr(hook, "name", None) or getattr(hook, "_tensor_name", None) for hook in hooks}
        for key, value in _layers.attributes_of(layer).items():
            for tensor in () if key in computed else _layers.tensors_in(value):
                is_view = is_strided(tensor) and tensor.untyped_storage()._cdata in storages
                if id(tensor) not in objects and (is_view or tensor.is_meta):
                    raise ValueError(
                        f"{prefix}{key} is {'a view of a weight' if is_view else 'on the meta device'}, and a state "
                        "dict cannot restore an attribute. Store the module with share_module"
                    )


class WholeModule(Version):
    """What `share_module` stores."""

    def __init__(self, name: str, number: int, stored: _modules.Stored) -> None:
        super().__init__(name, number)
        self._stored, self._contents, parts = stored, stored.contents or stored.skeleton, stored.parts
        tensors = _layers.without_wrappers(parts.tensors)
        self._storage_names: dict[int, str] = {}  # since a storage's key differs from one version to the next
        if in_range := [key for key in parts.storages if key not in parts.private]:
            owners = {each.untyped_storage().data_ptr(): name for name, each in tensors.items() if address_of(each)}
            for count, key in enumerate(in_range, 1):
                owner = owners.get(parts.storages[key].untyped_storage().data_ptr())
                self._storage_names[key] = f"storage {count} ({f'under {owner}' if owner else 'of extra state'})"
        self.sources = {name: parts.storages[key] for key, name in self._storage_names.items()} | tensors

    def replicate(self, module: Any, device: Any) -> Replica:
        if module is not None and self._stored.contents is not None:
            _filling.check_layers(module, self._stored.contents, self._stored.parts)
        own = {} if module is None else _layers.without_wrappers(_layers.tensors_of(module))
        replica = Replica(module, self.sources, {name: tensor.dtype for name, tensor in own.items()}, device)
        kept = {name: tensor for name, tensor in own.items() if _can_be_kept(tensor, replica.weights.get(name))}
        for name, tensor in kept.items():
            replica.weights[name].requires_grad_(tensor.requires_grad)
            vars(tensor).update(vars(replica.weights[name]))
        with replica.adopting(kept):
            self.load(replica, True)
        with contextlib.suppress(Exception):  # it has no state dict, so none will match it
            replica.note_keys(state_keys(replica.module, replica.weights))
        return replica

    def succeed(self, former: Version, replica: Replica) -> None:
        _filling.refuse(_shape_problems(replica.weights, self.sources))
        _filling.refuse(f"{name} is not shared" for name in replica.weights if name not in self.sources)
        _filling.refuse(self._tie_problems(replica))
        if self._contents != replica.contents and self._stored.contents is not None:
            _filling.check_update(replica.module, self._stored.contents, Parts(self._tensors_of(replica)))

    def _tensors_of(self, replica: Replica) -> dict[str, Any]:
        """Under the names that the stored ones have."""
        keys = _layers.without_wrappers({key: key for key in self._stored.parts.tensors})
        return {key: replica.weights[name] for name, key in keys.items()}

    def _tie_problems(self, replica: Replica) -> Iterator[str]:
        for (name, other), tie in replica.ties.items():
            if tie_between(self.sources[name], self.sources[other]) != tie:
                yield f"{name} is tied to {other} here, and not there"

    def _load_the_rest(self, replica: Replica) -> None:
        """Most versions differ in their weights alone, and leave the layers as the program has them."""
        parts = self._stored.parts
        is_same = self._contents == replica.contents and not (parts.private or parts.handles)
        is_current = replica.loaded == self.number or (is_same and not replica.has_loading_code)
        if not (replica.pass_on_changes() and is_current):
            replica.loaded, replica.contents = 0, None
            self._build(replica)
        replica.loaded, replica.contents = self.number, self._contents

    def _build(self, replica: Replica) -> None:
        """A layer starts in training mode only if the stored one and the built one both are. It then keeps its mode."""
        parts, modes = self._stored.parts, _modes(replica.module)
        if not replica.is_new:
            replica.keep_for_graphs()
        storages = {key: replica.weights[name] for key, name in self._storage_names.items()}
        storages |= zip(parts.private, self._copy_others(replica), strict=True)
        stored = self._stored._replace(parts=Parts(self._tensors_of(replica), parts.handles, storages))
        replica.module = _modules.build(self.name, stored, replica.module, True, is_update=not replica.is_new)
        for prefix, layer in _layers.layers_of(replica.module).items():
            if prefix in modes and not (replica.is_new and modes[prefix]):
                _layers.write(layer, {"training": modes[prefix]})
        replica.note_slots()

    def _copy_others(self, replica: Replica) -> list[Any]:
        """Each into the storage that had its place and size, so that a captured graph sees it."""
        parts, former, others = self._stored.parts, dict(enumerate(replica.others)), []
        for place, (key, home) in enumerate(parts.private.items()):
            own, source, device = former.get(place), parts.storages[key], torch.device(home or replica.device)
            if own is None or (own.shape, own.device) != (source.shape, device):
                own = torch.empty_like(source, device=device)
            others.append(own.copy_(source))
        replica.others = others
        return others


class StateDict(Version):
    def __init__(self, name: str, number: int, state: Mapping[str, Any]) -> None:
        super().__init__(name, number)
        self._entries, self._metadata = _layers.without_wrappers(dict(state)), getattr(state, "_metadata", None)

    def _match(self, weights: dict[str, Any], identities: dict[str, Any], keys: dict[str, StateKey]) -> list[str]:
        """Returns the weights that it lacks. A file has only one of the names of a tied weight."""
        _filling.refuse(f"{name} is not in the module" for name in self._entries if name not in keys)
        self.sources = {name: entry for name, entry in self._entries.items() if keys[name].is_weight}
        _filling.refuse(_shape_problems(weights, self.sources))
        given = {identities[name] for name in self.sources}
        _filling.refuse(
            f"{name} is not in the state dict"
            for name, key in keys.items()
            if name not in self._entries and not (key.is_weight and identities[name] in given)
        )
        return [name for name in weights if identities[name] not in given]

    def replicate(self, module: Any, device: Any) -> Replica:
        if module is None:
            raise TypeError(f'"{self.name}" is a state dict: build the module, and pass it in')
        own = _layers.without_wrappers(_layers.tensors_of(module))
        if lazy := [name for name, tensor in own.items() if torch.nn.parameter.is_lazy(tensor)]:
            raise ValueError(f"{lazy[0]} is lazy, so it has no shape until the module has been called")
        keys = state_keys(module, own)
        for name in self._match(own, {name: identity_of(tensor) for name, tensor in own.items()}, keys):
            if own[name].is_meta:
                raise ValueError(
                    f'{name} is on the meta device, and "{self.name}" has no values for it. Build the module with '
                    "real buffers, as accelerate.init_empty_weights() does, or store it with share_module"
                )
            self.kept[name] = own[name].detach().to("cpu", copy=True)
        _check_attributes(module, own)
        replica = Replica(module, own, {}, device)
        replica.note_keys(keys)
        replica.note_slots()
        with replica.adopting(own):
            self.load(replica, True)
        _modules.keep_weights(module)
        return replica

    def succeed(self, former: Version, replica: Replica) -> None:
        for name in self._match(replica.weights, replica.identities, replica.keys):
            if name in former.kept:
                self.kept[name] = former.kept[name]
            elif name in former.sources:
                self.kept[name] = former.sources[name].detach().to("cpu", copy=True)

    def _load_the_rest(self, replica: Replica) -> None:
        """Loading code may keep what it is given, or write to it. So it gets copies, and the mirror's own weights."""
        if replica.has_loading_code:
            replica.loaded, replica.contents = 0, None
            state: Any = OrderedDict()
            state._metadata = self._metadata
            for name, (key, is_weight) in replica.keys.items():
                state[key] = replica.weights[name].detach() if is_weight else copy.deepcopy(self._entries[name])
            with replica.copying_assignments():
                replica.module.load_state_dict(state)


def version_of(name: str, number: int, value: Any) -> Version:
    if (stored := _modules.read_stored(value)) is not None:
        return WholeModule(name, number, stored)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return StateDict(name, number, value)
    raise TypeError(f'"{name}" is a {type(value).__name__}: store a state dict there, or a module with share_module')
