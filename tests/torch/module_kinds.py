"""Modules that keep their state in every way that torch allows. Each takes `X`."""

import threading
import types

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def net(*middle):
    return nn.Sequential(nn.Linear(8, 8), *(middle or (nn.LayerNorm(8), nn.Dropout())), nn.Linear(8, 8))


class Image(torch.Tensor):
    pass


class Attributes(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.shift, self.gain = torch.rand(8), float(torch.rand((), device="cpu"))
        self.more = {"masks": [torch.rand(8)], "options": types.SimpleNamespace(power=self.gain)}
        self.transposed, self.id = self.weight.detach().T, id(self)
        self.register_buffer("cache", None, persistent=False)

    def forward(self, x):
        if self.cache is None:
            self.cache = self.bias.detach() * 2
        if not hasattr(self, "squared"):
            self.squared = self.bias**2
        extra = self.shift + self.more["masks"][0] * self.more["options"].power + self.cache + self.squared
        return x @ self.transposed * self.gain + extra


class ExtraState(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.table = torch.rand(8)

    def get_extra_state(self):
        return {"table": self.table}

    def set_extra_state(self, state):
        self.table.copy_(state["table"])

    def forward(self, x):
        return super().forward(x) + self.table


class HiddenState(nn.Linear):
    """Only its own loading code can restore it."""

    _version = 7

    def __init__(self):
        super().__init__(8, 8)
        self.engine = types.SimpleNamespace(lock=threading.Lock(), gain=float(torch.rand(())), table=torch.rand(8))

    def get_extra_state(self):
        return self.engine.gain

    def set_extra_state(self, gain):
        self.engine.gain = gain

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "half"] = self.engine.table / 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == 7
        self.engine.table.copy_(state.pop(prefix + "half").mul_(2))
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def forward(self, x):
        return super().forward(x) * self.engine.gain + self.engine.table


def write_in_place(layer, _):
    layer.weight.data.clamp_(-0.01, 0.01)
    torch.mul(layer.weight, 2, out=layer.weight.data)
    layer.bias.data = layer.bias + 1


def with_a_hook_that_writes():
    (module := net())[0].register_load_state_dict_post_hook(write_in_place)
    return module


def static_int8():
    body = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 2, 1), nn.ELU(), nn.Flatten(), nn.Linear(8, 8)
    module = nn.Sequential(quantization.QuantStub(), *body, quantization.DeQuantStub()).eval()
    module.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    module.qconfig = module.qconfig._replace(activation=quantization.default_observer)  # which is quick
    (prepared := quantization.prepare(module))(torch.randn(16, 8))
    return quantization.convert(prepared)


def observed():
    return net(quantization.PerChannelMinMaxObserver(ch_axis=1))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        tensordict = pytest.importorskip("tensordict")
        self.weights = tensordict.TensorDictParams(tensordict.TensorDict.from_module(net()), lock=True)

    def forward(self, x):
        return x @ self.weights["0", "weight"].T + sum(self.weights.values(True, True)).sum()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8)

    def forward(self, x):
        return self.lstm(x.unsqueeze(1))[0]


class HasScript(nn.Module):
    def __init__(self):
        super().__init__()
        self.script, self.head = torch.jit.script(net()), nn.Linear(8, 8)

    def forward(self, x):
        return self.head(self.script(x))


KINDS = {
    "dropout": net,
    "batch norm": lambda: net(nn.BatchNorm1d(8)),
    "attributes": Attributes,
    "extra state": ExtraState,
    "a hook that writes": with_a_hook_that_writes,
    "dynamic int8": lambda: quantization.quantize_dynamic(net(), {nn.Linear}),
    "int8 lstm": lambda: quantization.quantize_dynamic(nn.Sequential(nn.Unflatten(1, (1, 8)), nn.LSTM(8, 8))),
    "static int8": static_int8,
    "tensordict": Functional,
    "script": lambda: torch.jit.script(net()),
    "script lstm": lambda: torch.jit.script(Recurrent()),
    "script int8": lambda: torch.jit.script(quantization.quantize_dynamic(net(), {nn.Linear})),
    "script inside": HasScript,
    "trace": lambda: torch.jit.trace(net().eval(), X),
    "fx": lambda: torch.fx.symbolic_trace(net()),
    "old weight norm": lambda: net(nn.utils.weight_norm(nn.Linear(8, 8))),
    "old spectral norm": lambda: net(nn.utils.spectral_norm(nn.Linear(8, 8))),
    "pruned": lambda: net(prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)),
    "lazy": lambda: net(nn.LazyLinear(8), nn.LazyBatchNorm1d()),
    "gru": lambda: nn.GRU(8, 8),
}
UNPICKLABLE = {
    "hidden state": HiddenState,
    "weight norm": lambda: net(parametrizations.weight_norm(nn.Linear(8, 8))),
    "spectral norm": lambda: net(parametrizations.spectral_norm(nn.Linear(8, 8))),
}
