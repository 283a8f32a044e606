import importlib.util
import inspect
import itertools

import numpy as np
import pytest
from support import open_files, python, wait_until

import ipcmem

torch = pytest.importorskip("torch")
from ipcmem.torch import DataLoader  # noqa: E402


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        in_worker = torch.utils.data.get_worker_info() is not None
        assert not in_worker or "/dev/nvidia-uvm" not in open_files()
        return {"x": torch.full((3, 32, 32), float(index)), "rest": (np.arange(4) + index, index, str(index))}


def plain(batch):
    return torch.utils._pytree.tree_map(lambda x: (x.dtype, x.tolist()) if torch.is_tensor(x) else x, batch)


def first_only(samples):
    return samples[0]["x"] + 1


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 8},
        {"batch_size": 8, "num_workers": 2, "shuffle": True},
        {"batch_size": 8, "num_workers": 1, "multiprocessing_context": "spawn", "drop_last": True},
        {"batch_size": 8, "num_workers": 2, "persistent_workers": True, "collate_fn": first_only},
        {"batch_size": None, "num_workers": 1},
    ],
    ids=["in process", "shuffled", "spawn", "own collate", "unbatched"],
)
def test_the_loader_gives_torchs_batches_in_shared_memory(client, options):
    ours = DataLoader(Samples(), client=client, generator=torch.Generator().manual_seed(1), **options)
    theirs = torch.utils.data.DataLoader(Samples(), generator=torch.Generator().manual_seed(1), **options)
    for _ in range(1 + options.get("persistent_workers", 0)):
        batches = list(ours)
        assert plain(batches) == plain(list(theirs)) and len(batches) == len(ours)
        ipcmem.buffer_of(batches[0] if "collate_fn" in options else batches[0]["x"])


def test_a_loop_that_is_left_early_leaves_nothing_behind(client, host):
    loader = DataLoader(Samples(), 2, num_workers=2, prefetch_factor=4, pool=host)
    for _ in range(3):
        for _ in itertools.islice(loader, 2):
            wait_until(lambda: host.stats().in_transit >= 4)
    del _
    wait_until(lambda: host.stats().used == 0, seconds=30)


@pytest.mark.gpu
def test_batches_are_pinned_and_workers_never_touch_cuda(client):
    torch.ones(1, device="cuda")
    for number, batch in enumerate(DataLoader(Samples(), 10, num_workers=2, pin_memory=True, client=client)):
        assert batch["x"].is_pinned() and batch["rest"][1].is_pinned()
        assert batch["x"].cuda(non_blocking=True)[:, 0, 0, 0].tolist() == list(range(10 * number, 10 * number + 10))


def test_it_shows_its_arguments_and_can_be_rebuilt_from_them(client, host):
    given = {"batch_size": 5, "collate_fn": first_only, "pin_memory": True, "pool": host, "client": client}
    loader = DataLoader(Samples(), **given)
    assert all(getattr(loader, name) is value for name, value in given.items())
    assert list(inspect.signature(DataLoader).parameters) == [
        *inspect.signature(torch.utils.data.DataLoader).parameters,
        "client",
        "pool",
    ]
    twin = type(loader)(loader.dataset, **{name: getattr(loader, name) for name in given})
    twin.collate_fn = lambda samples: samples[-1]["x"]
    assert [ipcmem.buffer_of(batch).torch().max().item() for batch in twin] == list(range(4, 50, 5))


def test_it_is_generic_and_can_be_subclassed(host):
    class Doubled(DataLoader[int]):
        def __init__(self, *arguments, **options):
            self.client = "its own"
            super().__init__(*arguments, **options)

        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    assert DataLoader[int].__origin__ is DataLoader and Doubled(range(4), pool=host).client == "its own"
    assert [batch.tolist() for batch in Doubled(range(4), 2, pool=host)] == [[0, 2], [4, 6]]


def test_without_workers_gradients_and_unpicklable_batches_stay(host):
    weights = torch.ones(4, 3, requires_grad=True)
    next(iter(DataLoader(list(weights * 2), batch_size=4, pool=host))).sum().backward()
    assert weights.grad.sum() == 24
    local = next(
        iter(
            DataLoader(
                range(4),
                collate_fn=lambda _: {"f": lambda: 7, "w": weights, "s": weights.shape, "x": torch.ones(1)},
                pool=host,
            )
        )
    )
    assert local["f"]() == 7 and local["w"] is weights and type(local["s"]) is torch.Size


def to_gpu(samples):
    return {"gpu": torch.tensor(samples, device="cuda"), "host": torch.zeros(5000)}


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_a_batch_that_was_collated_on_the_gpu_stays_there(client, options):
    batches = list(DataLoader(range(4), 2, collate_fn=to_gpu, client=client, **options))
    assert all(batch["gpu"].is_cuda and not batch["host"].is_cuda for batch in batches)
    assert [batch["gpu"].tolist() for batch in batches] == [[0, 1], [2, 3]]


FRAMEWORKS = """
import sys, accelerate, lightning, torch, ipcmem
from ipcmem.torch import DataLoader

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.pooled = torch.nn.Linear(2000, 1), 0
    def training_step(self, batch):
        self.pooled += ipcmem.buffer_of(batch[0]).pool.name == "host"
        return self.linear(batch[0]).square().mean()
    def predict_step(self, batch):  # for this, Lightning builds a new loader with a sampler of its own
        return ipcmem.buffer_of(batch[0]).pool.name, batch[1].tolist()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)

data = torch.utils.data.TensorDataset(torch.rand(12, 2000), torch.arange(12))
def loader():
    return DataLoader(data, 4, num_workers=1, client=ipcmem.connect(sys.argv[1]), pool="host")

quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer, model = lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet), Model()
trainer.fit(model, loader())
expected = [list(range(n, n + 4)) for n in (0, 4, 8)]
assert model.pooled == 6 and trainer.predict(model, loader()) == [("host", labels) for labels in expected]

def pooled_labels(loader):
    return [labels.tolist() for x, labels in loader if ipcmem.buffer_of(x).pool.name == "host"]
prepared = accelerate.Accelerator(cpu=True).prepare(loader())
assert pooled_labels(prepared) == expected and pooled_labels(accelerate.skip_first_batches(prepared, 2)) == expected[2:]
shard = accelerate.data_loader.prepare_data_loader(loader(), num_processes=3, process_index=1)
assert pooled_labels(shard) == expected[1:2]
"""


def test_it_works_under_lightning_and_accelerate(client):
    if not all(map(importlib.util.find_spec, ("lightning", "accelerate"))):
        pytest.skip("needs lightning and accelerate")
    python(FRAMEWORKS, client.address)
