import importlib.util
import inspect
import itertools
import multiprocessing
import random
import re
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import ipcmem
from tests.support import open_files, python, wait_until

torch = pytest.importorskip("torch")
from torch.utils.data._utils.collate import collate, default_collate_fn_map  # noqa: E402

from ipcmem.torch import DataLoader  # noqa: E402
from tests.torch.batch_kinds import Handle, Padded, Record, Tagged, numbers, samples_to_collate, whole_batches  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, about sparse tensors and a missing GPU


@pytest.fixture(autouse=True)
def fork_by_default():
    """As before Python 3.14. Many of these datasets, and what is registered for them, cannot be pickled."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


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
        {"batch_size": 8, "num_workers": 2, "shuffle": True},
        {"batch_size": 8, "num_workers": 1, "multiprocessing_context": "spawn", "drop_last": True},
        {"batch_size": 8, "num_workers": 2, "persistent_workers": True, "collate_fn": first_only},
        {"batch_size": None, "num_workers": 1},
    ],
    ids=["shuffled", "spawn", "own collate", "unbatched"],
)
def test_the_loader_gives_torchs_batches_in_shared_memory(client, options):
    ours = DataLoader(Samples(), client=client, generator=torch.Generator().manual_seed(1), **options)
    theirs = torch.utils.data.DataLoader(Samples(), generator=torch.Generator().manual_seed(1), **options)
    for _ in range(1 + options.get("persistent_workers", 0)):
        batches = list(ours)
        assert plain(batches) == plain(list(theirs)) and len(batches) == len(ours)
        ipcmem.buffer_of(batches[0] if "collate_fn" in options else batches[0]["x"])


def facts(obj, arrays):
    """All that a program can tell about an object, but for where it lies. Its arrays are added to `arrays`."""
    if isinstance(obj, torch.Tensor):
        found = [obj.dtype, obj.layout, obj.requires_grad, obj.is_leaf, obj.is_conj(), obj.is_neg()]
        if obj.is_nested:
            found += [each.tolist() for each in obj.unbind()]
        elif obj.layout is not torch.strided:
            found += [obj.to_dense().tolist()]
        else:
            found += [obj.shape, obj.stride(), obj.is_meta or obj.tolist()]
            arrays += [] if obj.is_meta else [obj]
    elif isinstance(obj, np.ndarray):
        found = [obj.dtype, obj.shape, obj.strides, obj.flags.writeable, obj.tolist()]
        arrays.append(obj)
    elif isinstance(obj, Mapping):
        found = [(key, facts(item, arrays)) for key, item in obj.items()]
    elif isinstance(obj, list | tuple):
        found = [facts(item, arrays) for item in obj]
    else:
        found = None if hasattr(obj, "__dict__") else obj
    return type(obj), found, {name: facts(item, arrays) for name, item in getattr(obj, "__dict__", {}).items()}


def as_numpy(array):
    if isinstance(array, np.ndarray):
        return array
    bare = torch.empty(0, dtype=getattr(torch, f"int{min(8 * array.element_size(), 64)}"))
    return bare.set_(array.untyped_storage(), array.storage_offset(), array.shape, array.stride()).numpy()


def outcomes(loader, names, dataset=None):
    """By name, each batch's facts and which of its arrays overlap each other or the dataset's; or its error."""
    found, batches, own = {}, iter(loader), []
    facts(dataset, own)
    for name in names:
        try:
            batch, arrays = next(batches), []
        except Exception as error:
            # A worker's error has its traceback in front.
            found[name] = type(error), re.split(r"\n\w+Error: ", str(error))[-1].strip()
            continue
        described = facts(batch, arrays)
        pairs = itertools.product(arrays, arrays + own)
        found[name] = described, [(a is b, np.shares_memory(as_numpy(a), as_numpy(b))) for a, b in pairs]
    assert next(batches, None) is None
    return found


def assert_collates_as_torch(cases, pool, client, **options):
    """Each case is the samples of one batch."""
    samples, places = [sample for case in cases.values() for sample in case], itertools.count()
    options["batch_sampler"] = [[next(places) for _ in case] for case in cases.values()]
    ours = outcomes(DataLoader(samples, client=client, pool=pool, **options), cases)
    assert ours == outcomes(torch.utils.data.DataLoader(samples, **options), cases)
    return ours


WAYS = pytest.mark.parametrize(("workers", "pool_name"), [(0, None), (0, "host"), (1, "host")])


@WAYS
def test_the_default_collate_gives_torchs_batch_or_torchs_error(client, workers, pool_name):
    assert_collates_as_torch(samples_to_collate(), pool_name, client, num_workers=workers)


@WAYS
def test_conjugated_and_negated_samples_are_stacked_by_their_values(client, workers, pool_name):
    x = (numbers(3) * 1j).conj()
    (batch,) = DataLoader([(x, x.imag)] * 2, 2, num_workers=workers, pool=pool_name, client=client)
    assert facts(batch, []) == facts(torch.utils.data.default_collate([(x, x.imag)] * 2), [])


def pad(batch, *, collate_fn_map):
    return torch.nn.utils.rnn.pad_sequence([each.as_subclass(torch.Tensor) for each in batch], batch_first=True)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("padded", [torch.Tensor, Padded])
def test_what_is_registered_with_the_default_collate_runs(client, monkeypatch, workers, padded):
    def collate_records(batch, *, collate_fn_map):
        return Record(collate([record.x for record in batch], collate_fn_map=collate_fn_map))

    monkeypatch.setitem(default_collate_fn_map, padded, pad)
    monkeypatch.setitem(default_collate_fn_map, np.ndarray, lambda batch, collate_fn_map: np.stack(batch))
    monkeypatch.setitem(default_collate_fn_map, int, lambda batch, collate_fn_map: sum(batch))
    monkeypatch.setitem(default_collate_fn_map, Record, collate_records)
    cases = {
        "padded": [numbers(size).as_subclass(padded) for size in (2, 3)],
        "others": [(np.ones(2000), 1, Record(numbers(3)))] * 2,
    }
    found = assert_collates_as_torch(cases, "host", client, num_workers=workers)
    assert [described[0] for described, _ in found.values()] == [torch.Tensor, list]


def as_it_is(sample):
    return sample


def assert_hands_on_as_torch(client, pool, but=None, **options):
    def run(cls, **more):  # torch's workers move the dataset's storages, so each loader has its own
        cases = {name: batch for name, batch in whole_batches().items() if name != but}
        dataset = list(cases.values())
        return outcomes(cls(dataset, batch_size=None, **options, **more), cases, dataset)

    assert run(DataLoader, client=client, pool=pool) == run(torch.utils.data.DataLoader)


@pytest.fixture
def handles(monkeypatch):
    monkeypatch.setitem(ForkingPickler._extra_reducers, Handle, lambda handle: (Handle, (handle.x,)))


@WAYS
@pytest.mark.parametrize("collate_fn", [None, as_it_is])
def test_any_other_batch_arrives_as_from_torch(client, handles, workers, pool_name, collate_fn):
    assert_hands_on_as_torch(client, pool_name, num_workers=workers, collate_fn=collate_fn)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_tensordict_keeps_its_state(host, workers):
    tensordict = pytest.importorskip("tensordict")

    def describe(batch):
        state = batch.batch_size, batch.names, batch.is_locked, batch.is_consolidated(), batch["note"]
        return state, batch["x"].tolist(), batch["more", "y"].tolist()

    data = tensordict.TensorDict({"x": numbers(4, 2000), "more": {"y": numbers(4)}, "note": "kept"}, [4], names=["row"])
    given = [data, data.clone().lock_(), data.consolidate(), data.consolidate(metadata=True)]
    options = {"batch_size": None, "num_workers": workers, "collate_fn": as_it_is}
    batches = list(DataLoader(given, pool=host, **options))
    assert list(map(describe, batches)) == list(map(describe, torch.utils.data.DataLoader(given, **options)))
    assert not workers or all(ipcmem.buffer_of(batch["x"]).pool.name == "host" for batch in batches)


def test_what_torchs_workers_would_spoil_arrives_intact(host):
    x, weights = numbers(3) * 1j, numbers(3).requires_grad_()
    given = [x.conj(), x.conj().imag, weights * 2, torch.quantize_per_tensor(numbers(3), 0.5, 0, torch.qint8)]
    batches = iter(DataLoader([*given, lambda: 0], None, num_workers=1, pool=host))
    *others, quantized = itertools.islice(batches, 4)
    assert [(each.tolist(), each.requires_grad) for each in others] == [
        (each.tolist(), each.requires_grad) for each in given[:3]
    ]
    assert quantized.dequantize().tolist() == [0, 1, 2]
    with pytest.raises(Exception, match=r"Can't (pickle|get) local object"):
        next(batches)


def test_a_view_does_not_bring_its_dataset_along(client):
    pool, table = client.register_pool("small", kind="host", capacity="2MiB"), numbers(8, 512, 128, 3)
    given = [table[3, :9], table[3, :9].as_subclass(Tagged), table.permute(0, 3, 1, 2)[..., :8, :8]]
    batches = list(DataLoader(given, None, num_workers=1, pool=pool))
    assert all(map(torch.equal, batches, given)) and batches[2].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_collate_stacks_straight_into_a_named_pool(client, monkeypatch, workers):
    def stack(tensors, dimension, out=None):
        return real(tensors, dimension, out=out).fill_(ipcmem.buffer_of(out)._reference.name[0])

    real, pool = torch.stack, client.register_pool("small", kind="host", capacity="2MiB")  # no room for a copy
    monkeypatch.setattr(torch, "stack", stack)
    (batch,) = DataLoader([np.zeros(200_000, "int32")] * 2, 2, num_workers=workers, pool=pool)
    assert batch.shape == (2, 200_000) and batch[0, 0] == ipcmem.buffer_of(batch)._reference.name[0]


def test_a_workers_arrays_arrive_in_the_pool_and_only_what_was_shared_is_the_same_bytes(client, host):
    shared = host.zeros(5000, "float32")
    given = [np.zeros(5000), torch.zeros(5000).share_memory_(), shared.numpy(), shared.torch()[:10], shared]
    ((array, tensor, *views),) = DataLoader([given], None, num_workers=1, collate_fn=as_it_is, pool=host)
    assert ipcmem.buffer_of(array).pool.name == ipcmem.buffer_of(tensor).pool.name == "host"
    (queue := client.queue()).put(array)
    array += 1
    tensor += 1
    shared.numpy()[0] = 7
    assert not queue.get().any() and not given[1].any() and [float(view[0]) for view in views] == [7, 7, 7]


def assert_can_be_resized(batch):
    images, labels = batch
    assert images.resize_(100, 3)[:2].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert torch.arange(5000, out=labels.resize_(0))[-1] == 4999


def test_without_workers_a_batch_can_be_resized(client):
    assert_can_be_resized(*DataLoader(list(zip(numbers(2, 3), range(2), strict=True)), 2, client=client))


class Draws(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torch.rand(2000), random.random(), np.random.rand()) for _ in range(3))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_it_draws_the_random_numbers_that_torchs_would(host, options):
    def run(cls, **more):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        loader = cls(Draws(), 2, **options, **more)
        return plain([*loader, *loader, next(iter(Draws()))])

    assert run(DataLoader, pool=host) == run(torch.utils.data.DataLoader)


def test_a_loader_without_workers_can_run_in_anothers_worker(host):
    class Nested(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (batch + 1 for batch in DataLoader(numbers(4), 2, pool=host))

    assert [batch.tolist() for batch in DataLoader(Nested(), None, num_workers=1, pool=host)] == [[1, 2], [3, 4]]


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_does_to_a_batch_what_torchs_does(client, handles, workers):
    torch.ones(1, device="cuda")
    options = {"num_workers": workers, "pin_memory": True}
    assert_hands_on_as_torch(client, None, "expanded", collate_fn=as_it_is, **options)  # which torch cannot pin
    assert_collates_as_torch(samples_to_collate(), None, client, **options)


@pytest.mark.gpu
def test_pinning_copies_only_what_is_not_in_a_pinned_pool(client):
    torch.ones(1, device="cuda")
    options = {"num_workers": 1, "pin_memory": True, "client": client}
    for batch in DataLoader(Samples(), 25, **options):
        assert ipcmem.buffer_of(batch["x"]).pool.name == ipcmem.buffer_of(batch["rest"][1]).pool.name == "pinned"
    assert [batch["x"].is_pinned() for batch in DataLoader(Samples(), 25, pool="host", **options)] == [True, True]


class Unpinnable:
    def pin_memory(self):
        raise ZeroDivisionError


@pytest.mark.gpu
def test_a_batch_that_cannot_be_pinned_fails_alone(client):
    given = [numbers(2), Unpinnable(), numbers(3)]
    batches = iter(DataLoader(given, None, num_workers=2, collate_fn=as_it_is, pin_memory=True, client=client))
    assert next(batches).is_pinned()
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [batch.tolist() for batch in batches] == [given[2].tolist()]


@pytest.mark.gpu
def test_accelerates_loader_pins_as_torchs_does(client):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    options = {"num_workers": 1, "pin_memory": True, "collate_fn": as_it_is, "client": client}
    loader = DataLoader([numbers(2000)] * 2, 2, **options)
    ((first, second),) = prepare(loader, num_processes=1, process_index=0)
    assert ipcmem.buffer_of(first).pool.name == "pinned" and second.is_pinned()
    assert first.equal(second) and first.data_ptr() != second.data_ptr()


@pytest.mark.gpu
def test_without_workers_the_default_collate_pins_its_batch_once_cuda_is_in_use(client):
    torch.ones(1, device="cuda")
    (batch,) = DataLoader(list(zip(numbers(2, 3), range(2), strict=True)), 2, client=client)
    assert batch[0].is_pinned() and batch[1].is_pinned()
    assert_can_be_resized(batch)
    assert_collates_as_torch(samples_to_collate(), None, client)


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
    twin.num_workers, twin.prefetch_factor, twin.pin_memory = 1, 2, False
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
