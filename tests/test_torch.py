import itertools

import numpy as np
import pytest
from support import finish, open_files, receive, wait_until

import ipcmem

torch = pytest.importorskip("torch")
from ipcmem.torch import DataLoader, load_module, share_module  # noqa: E402

POOLS = ["host", pytest.param("cuda:0", marks=pytest.mark.gpu)]


class Image(torch.Tensor):
    pass


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(50, 32), torch.nn.Linear(32, 50)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(32), persistent=False)

    def forward(self, tokens):
        return self.head(self.embed(tokens) * self.scale)


@pytest.fixture
def model(client):
    yield Model().eval()
    client.store.clear()


def run_shared(pipe, client, skeleton):
    with torch.device("meta"):
        own = Model() if skeleton else None
    model = load_module(client, "model", own, timeout=60)
    assert model.head.weight is model.embed.weight and isinstance(model.head.weight, torch.nn.Parameter)
    assert all(ipcmem.buffer_of(tensor).readonly for tensor in [*model.parameters(), model.scale])
    assert "scale" not in model.state_dict()
    pipe.send(model(torch.arange(5, device=model.scale.device)).tolist())


@pytest.mark.parametrize("skeleton", [False, True])
@pytest.mark.parametrize("pool", POOLS)
def test_a_module_arrives_with_tied_weights_and_every_buffer(client, model, children, pool, skeleton):
    worker, pipe = children.talk(run_shared, client, skeleton)
    share_module(client, "model", model, pool=pool)
    where = "cpu" if pool == "host" else pool
    assert receive(pipe) == model.to(where)(torch.arange(5, device=where)).tolist()
    finish(worker)
    assert client.pool(pool).stats().used < 2 * model.head.weight.nbytes


def test_a_module_that_does_not_match_is_left_untouched(client, model):
    share_module(client, "model", model)
    other = Model()
    other.head, other.extra = torch.nn.Linear(32, 7), torch.nn.Parameter(torch.ones(1))
    before = other.embed.weight
    with pytest.raises(ValueError, match=r"extra is not shared; head.weight has shape \(7, 32\) here"):
        load_module(client, "model", other)
    assert other.embed.weight is before
    with pytest.raises(TimeoutError):
        load_module(client, "absent")


def test_a_module_that_does_not_pickle_still_shares_its_weights(client, model):
    model.hook = lambda: None
    share_module(client, "model", model)
    with pytest.raises(TypeError, match="pass it in"):
        load_module(client, "model")
    assert torch.equal(load_module(client, "model", Model()).scale, model.scale)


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
