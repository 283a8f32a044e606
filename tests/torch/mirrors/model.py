"""The model that most of these tests mirror. Importing it skips them without torch."""

import copy

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn
TOKENS = torch.arange(5)


class Model(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(50, width), nn.BatchNorm1d(width), nn.Linear(width, 50)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.linspace(1, 2, width, device="cpu"), persistent=False)
        self.eval()

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)) * self.scale)


def on_meta(make=Model):
    with torch.device("meta"):
        return make()


def agrees(mirror, model, where="cpu", module=None):
    found = (mirror.module if module is None else module)(TOKENS.to(where))
    return torch.allclose(found, copy.deepcopy(model).to(where)(TOKENS.to(where)), atol=1e-5)


def addresses(module):
    return [tensor.data_ptr() for tensor in [*module.parameters(), *module.buffers()]]


def ignore(*_):
    pass
