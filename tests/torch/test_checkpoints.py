import copy
import random

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

gpu = pytest.mark.gpu
OPTIMIZERS = {
    "adam": torch.optim.AdamW,
    "fused": lambda weights: torch.optim.Adam(weights, fused=True, amsgrad=True),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
}


class Run:
    def __init__(self, optimizer, device):
        layers = nn.Linear(8, 300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 300)
        self.device, self.model = device, nn.Sequential(*layers).to(device)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)
        self.generators = [torch.default_generator, *torch.cuda.default_generators[: device == "cuda"]]

    def steps(self):
        losses = []
        for _ in range(3):
            self.optimizer.zero_grad()
            loss = self.model(torch.rand(4, 8).to(self.device) * np.random.rand() + random.random()).square().mean()
            loss.backward()
            self.optimizer.step()
            self.schedule.step()
            losses.append(loss.item())
        return losses

    def state(self):
        state = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "schedule")}
        generators = [generator.get_state() for generator in self.generators]
        return state | {"torch": generators, "numpy": np.random.get_state(), "python": random.getstate()}

    def restore(self, state):
        for name in ("model", "optimizer", "schedule"):
            getattr(self, name).load_state_dict(state[name])
        for generator, saved in zip(self.generators, state["torch"], strict=True):
            generator.set_state(saved)
        np.random.set_state(state["numpy"])
        random.setstate(state["python"])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("device", "pool"),
    [
        ("cpu", "host"),
        *(pytest.param(*each, marks=gpu) for each in [("cpu", "pinned"), ("cuda", "pinned"), ("cuda", None)]),
    ],
)
def test_training_goes_on_from_a_checkpoint_as_often_as_it_is_restored(client, optimizer, device, pool):
    run, side = Run(optimizer, device), torch.cuda.Stream() if device == "cuda" else None
    run.steps()
    client.store.put("checkpoint", run.state(), pool=pool, stream=side)
    if side:
        torch.cuda.current_stream().wait_stream(side)
    wanted = run.steps()
    for _ in range(2):
        (run := Run(optimizer, device)).restore(copy.deepcopy(client.store["checkpoint"]))
        assert run.steps() == wanted
    del client.store["checkpoint"]
