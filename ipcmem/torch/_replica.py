"""A mirror's module, and the tensors of its own that the module must keep."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ipcmem.torch import _filling, _layers
from ipcmem.torch._weights import address_of, identity_of, make_twins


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


def _firsts(keys: dict[str, Any]) -> dict[str, str]:
    """For each name that has the key of an earlier one, the first such."""
    first: dict[object, str] = {}
    return {name: other for name, key in keys.items() if (other := first.setdefault(key, name)) != name}


class Replica:
    """`weights` has the parameters and buffers, and any storage of extra state or under a view of a weight."""

    def __init__(self, module: Any, originals: dict[str, Any], dtypes: dict[str, Any], device: Any) -> None:
        self.module, self.device = module, device
        self.memory, self.weights = make_twins(originals, dtypes, device)
        self.addresses = {name: address_of(tensor) for name, tensor in self.weights.items()}
        self.identities = {name: identity_of(tensor) for name, tensor in self.weights.items()}
        self.equals, self.ties = _firsts(self.identities), _firsts({k: v for k, v in self.addresses.items() if v})
        self.others: list[Any] = []  # the storages of the tensors in its attributes, which are not in the range
        self.is_new = True
        self.loaded = 0  # the version that its attributes are from, or 0 for none
        self.contents: object = None  # and that version's description of them
        self.keys: dict[str, StateKey] = {}
        self.has_loading_code = False
        self._slots: list[tuple[Any, str, str, str]] = []  # a layer, its dict's name, the key there, and the name

    def note_keys(self, keys: dict[str, StateKey]) -> None:
        self.keys, layers = keys, _layers.layers_of(self.module)
        self.has_loading_code = not all(key.is_weight for key in keys.values()) or bool(_filling.loading_layers(layers))

    def note_slots(self) -> None:
        self.is_new = False
        self._slots = [
            (layer, kind, key, prefix + key)
            for prefix, layer in _layers.layers_of(self.module).items()
            for kind in ("_parameters", "_buffers")
            for key, _ in getattr(layer, kind).items()
            if prefix + key in self.weights and not _layers.is_script(layer)
        ]

    def in_range(self) -> list[Any]:
        return list({id(tensor): tensor for name, tensor in self.weights.items() if self.addresses[name]}.values())

    @contextlib.contextmanager
    def copying_assignments(self) -> Iterator[None]:
        """What the block assigns to a weight, or to its `data`, is copied into it instead."""
        homes = {name: self.weights[name].data for name, address in self.addresses.items() if address}
        try:
            yield
        finally:
            for layer, kind, key, name in self._slots:
                found = vars(layer)[kind].get(key)
                if name in homes and found is not None and identity_of(found) != self.identities[name]:
                    values = found.data
                    self.weights[name].data, vars(layer)[kind][key] = homes[name], self.weights[name]
                    homes[name].copy_(values.view(homes[name].shape))

    def reclaim_slots(self) -> None:
        """Raises if the module no longer computes with our tensors, so that a copy into them would go unnoticed.

        A buffer that its layer has assigned anew is put back, unless it is a cache.
        """
        moved = [
            name for name, address in self.addresses.items() if address and self.weights[name].data_ptr() != address
        ]
        assigned = []
        for layer, kind, key, name in self._slots:
            found, own = vars(layer)[kind].get(key), self.weights[name]
            if found is None or found is own or key in layer._non_persistent_buffers_set:
                continue
            if kind == "_buffers" and (found.shape, found.dtype, found.device) == (own.shape, own.dtype, own.device):
                assigned.append((layer, key, own))
            elif identity_of(found) != self.identities[name]:
                moved.append(name)
        if moved:
            raise RuntimeError(
                f"{moved[0]} is no longer in its Mirror's memory, as after to(), half() or an assignment. Make a new "
                "Mirror, and pass it a module that has the dtypes you want"
            )
        for layer, key, own in assigned:
            layer._buffers[key] = own
