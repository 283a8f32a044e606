"""A mirror's module, and the tensors of its own that the module must keep."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ipcmem.client.gpu import torch_captures
from ipcmem.torch import _filling, _layers
from ipcmem.torch._weights import address_of, exchange, identity_of, make_twins, overlaps, tie_between


class StateKey(NamedTuple):
    key: str  # with any wrappers
    is_weight: bool  # the entry is the weight of that name, and not made by some code


def state_keys(module: Any, weights: dict[str, Any]) -> dict[str, StateKey]:
    """Those of its state dict, by their names without wrappers."""
    state = module.state_dict(keep_vars=True)
    return {
        name: StateKey(key, name in weights and identity_of(state[key]) == identity_of(weights[name]))
        for name, key in _layers.without_wrappers({key: key for key in state}).items()
    }


class _Slot(NamedTuple):
    layer: Any
    kind: str  # the name of the layer's dict
    key: str
    name: str

    def found(self) -> Any:
        return vars(self.layer)[self.kind].get(self.key)

    def may_be_a_cache(self) -> bool:
        return self.key in self.layer._non_persistent_buffers_set


class Replica:
    """`weights` has the parameters and buffers, and any storage of extra state or under a view of a weight."""

    def __init__(self, module: Any, originals: dict[str, Any], dtypes: dict[str, Any], device: Any) -> None:
        self.module, self.device = module, device
        self.memory, self.weights = make_twins(originals, dtypes, device)
        self.addresses = {name: address_of(tensor) for name, tensor in self.weights.items()}
        self.identities = {name: identity_of(tensor) for name, tensor in self.weights.items()}
        first: dict[object, str] = {}
        self.first_names = {name: first.setdefault(identity, name) for name, identity in self.identities.items()}
        self.ties = {pair: tie_between(*map(self.weights.get, pair)) for pair in overlaps(self.weights).items()}
        self.others: list[Any] = []  # the storages of the tensors in its attributes, which are not in the range
        self.is_new = True
        self.loaded = 0  # the version that its attributes are from, or 0 for none
        self.contents: object = None  # and that version's description of them
        self.keys: dict[str, StateKey] = {}
        self.has_loading_code = False
        self._slots: list[_Slot] = []
        self._children: list[tuple[dict[str, Any], dict[str, Any]]] = []  # each layer's, and a copy
        self._displaced: dict[_Slot, Any] = {}  # the values that a buffer had when its layer took another tensor
        self._captures, self._in_graphs = torch_captures.count, list[Any]()

    @contextlib.contextmanager
    def adopting(self, own: dict[str, Any]) -> Iterator[None]:
        """These tensors of the module take the places of their twins, unless the block raises."""
        taken: dict[int, Any] = {}
        with contextlib.ExitStack() as undo:
            for name, tensor in {id(tensor): (name, tensor) for name, tensor in own.items()}.values():
                if taken.setdefault(id(twin := self.weights[name]), tensor) is tensor:
                    exchange(tensor, twin)
                    undo.callback(exchange, tensor, twin)
            self.weights = {name: taken.get(id(twin), twin) for name, twin in self.weights.items()}
            yield
            undo.pop_all()

    def note_keys(self, keys: dict[str, StateKey]) -> None:
        self.keys, layers = keys, _layers.layers_of(self.module)
        self.has_loading_code = not all(key.is_weight for key in keys.values()) or bool(_filling.loading_layers(layers))

    def note_slots(self) -> None:
        layers = {
            prefix: each for prefix, each in _layers.layers_of(self.module).items() if not _layers.is_script(each)
        }
        self.is_new, self._displaced = False, {}
        self._children = [(layer._modules, dict(layer._modules)) for layer in layers.values() if layer._modules]
        self._slots = [
            _Slot(layer, kind, key, prefix + key)
            for prefix, layer in layers.items()
            for kind in ("_parameters", "_buffers")
            for key in getattr(layer, kind)
            if prefix + key in self.weights
        ]

    def keep_for_graphs(self) -> None:
        """Ahead of a step that drops the layers' caches, which a graph captured since the last one may read."""
        if self._captures != torch_captures.count:
            self._captures = torch_captures.count
            self._in_graphs += _layers.tensors_in(list(map(_layers.slots_of, _layers.layers_of(self.module).values())))

    def in_range(self) -> list[Any]:
        return list({id(tensor): tensor for name, tensor in self.weights.items() if self.addresses[name]}.values())

    @contextlib.contextmanager
    def copying_assignments(self) -> Iterator[None]:
        """What the block assigns to a weight, or to its `data`, is copied into it instead. A cache may change size."""
        homes = {name: self.weights[name].data for name, address in self.addresses.items() if address}
        watched = [slot for slot in self._slots if slot.name in homes and slot not in self._displaced]
        try:
            yield
        finally:
            for slot in watched:
                found, own, home = slot.found(), self.weights[slot.name], homes[slot.name]
                if found is None or identity_of(found) == self.identities[slot.name]:
                    continue
                if not (slot.may_be_a_cache() and found is not own and found.shape != home.shape):
                    values = found.data
                    own.data, vars(slot.layer)[slot.kind][slot.key] = home, own
                    home.copy_(values.view(home.shape))

    def pass_on_changes(self) -> bool:
        """From our buffers to the tensors that have displaced them, such as casts. False if one has another shape."""
        for slot, before in self._displaced.items():
            if not torch.equal(own := self.weights[slot.name], before):
                if (found := slot.found()) is None or found.shape != own.shape:
                    return False
                with torch.inference_mode():  # in which the layer may have made it
                    found.copy_(own)
                before.copy_(own)
        return True

    def _lost(self, slots: list[_Slot]) -> list[str]:
        """A weight may have another name by now, as under a wrapper or a parametrization."""
        left = Counter(map(identity_of, _layers.tensors_of(self.module).values()))
        left.subtract(identity_of(self.weights[slot.name]) for slot in slots)
        return [slot.name for slot in slots if left[identity_of(self.weights[slot.name])] < 0]

    def reclaim_slots(self) -> None:
        """Raises if the module no longer computes with our tensors, so that a copy into them would go unnoticed.

        A buffer that its layer has assigned anew is put back, unless it may be a cache.
        """
        weights, assigned = self.weights, []
        moved = [name for name, address in self.addresses.items() if address and weights[name].data_ptr() != address]
        is_rearranged = any(now != before for now, before in self._children)
        for slot in [
            slot for slot in self._slots if vars(slot.layer)[slot.kind].get(slot.key) is not weights[slot.name]
        ]:
            found, own = slot.found(), weights[slot.name]
            if slot.may_be_a_cache():
                if slot not in self._displaced and self.addresses[slot.name]:
                    self._displaced[slot] = own.clone()
            elif found is None:
                is_rearranged = True
            elif slot.kind == "_buffers" and _format_of(found) == _format_of(own):
                assigned.append(slot)
            elif identity_of(found) != self.identities[slot.name]:
                moved.append(slot.name)
        if is_rearranged:
            moved += self._lost([slot for slot in self._slots if not (slot.may_be_a_cache() or slot in assigned)])
        if moved:
            raise RuntimeError(
                f"{moved[0]} is no longer in its Mirror's memory, as after to(), half(), or replacing it or its layer. "
                "Store the model as you want to run it, or pass a new Mirror a module that has the dtypes you want"
            )
        for slot in assigned:
            slot.layer._buffers[slot.key] = weights[slot.name]


def _format_of(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
