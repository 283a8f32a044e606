"""Storages that move into a pool, and pooled tensors on multiprocessing's own queues."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest

import ipcmem
from tests.support import MiB, finish, python, receive

torch = pytest.importorskip("torch")
from ipcmem.torch import _moving, share_memory_  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
POOLS = {"cpu": "host", "cuda:0": "cuda:0"}


@pytest.fixture(params=["as this torch can", "tensor by tensor"], autouse=True)
def how(request, client, monkeypatch):
    monkeypatch.setenv("IPCMEM_ADDRESS", client.address)
    if request.param == "tensor by tensor":
        monkeypatch.setattr(_moving, "CAN_SWAP", False)


def through_multiprocessing(obj):
    return pickle.loads(ForkingPickler.dumps(obj))


@pytest.mark.parametrize("device", DEVICES)
def test_a_module_moves_in_place_and_goes_on_training(client, device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)).to(device)
    model[2].weight = model[0].weight
    optimizer, before = torch.optim.SGD(model.parameters(), 1), [p.tolist() for p in model.parameters()]
    assert share_memory_(model) is model and [p.tolist() for p in model.parameters()] == before
    assert {ipcmem.buffer_of(t).pool.name for t in model.state_dict().values()} == {POOLS[device]}
    twin = through_multiprocessing(model.share_memory())
    model(torch.rand(4, 8, device=device)).square().sum().backward()
    optimizer.step()
    assert twin[2].weight is twin[0].weight and twin[2].bias.tolist() == model[2].bias.tolist() != before[-1]
    assert twin[1].num_batches_tracked == 1


@pytest.mark.parametrize("device", DEVICES)
def test_views_follow_their_storage(device):
    base = torch.zeros(10, 10, device=device)
    column = base[:, 3]
    share_memory_({"all": [base, (column,)], "other": "ignored"})
    through_multiprocessing(column).fill_(1)
    assert base.sum() == column.sum() == 10 and ipcmem.buffer_of(base).shape == (10, 10) and base.is_shared()


def test_a_view_that_was_left_out_follows_or_nothing_moves():
    first, base = torch.ones(3), torch.zeros(10)
    unseen = base[5:]
    if _moving.CAN_SWAP:
        share_memory_([first, base])[1].fill_(1)
        assert unseen.sum() == 5
    else:
        with pytest.raises(RuntimeError, match="other tensors use its storage"):
            share_memory_([first, base])
        assert not first.is_shared()


def test_a_move_is_no_write_and_keeps_what_a_tensor_is():
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    with torch.inference_mode():
        inferred = torch.ones(3)
    conjugated = torch.full((3,), 1j).conj()
    share_memory_([weight, inferred, conjugated])
    loss.backward()
    assert weight.grad.tolist() == [2] * 3 and inferred.is_inference()
    assert through_multiprocessing(conjugated).tolist() == conjugated.tolist() == [-1j] * 3


def test_what_torch_shares_already_stays_shared():
    tensor = torch.zeros(3).share_memory_()
    twin = through_multiprocessing(tensor)
    share_memory_(tensor).fill_(1)
    assert twin.sum() == 3


def test_bad_arguments_are_named_and_move_nothing(client):
    small, tensor = client.register_pool("small", kind="host", capacity=MiB), torch.ones(3)
    with pytest.raises(TypeError, match="not a str"):
        share_memory_("weights")
    with pytest.raises(TypeError, match="sparse"):
        share_memory_([tensor, torch.eye(2).to_sparse()])
    with pytest.raises(ipcmem.PoolExhausted):
        share_memory_([tensor, torch.ones(MiB)], pool=small)
    assert not tensor.is_shared() and ipcmem.buffer_of(share_memory_(tensor, pool="small")).pool is small


class Wrapper(torch.Tensor):
    """As a DTensor is."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        raise NotImplementedError


def test_a_tensor_without_memory_of_its_own_is_named_and_moves_nothing(host):
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(5000)
    for tensor in (Wrapper(torch.ones(5000)), fake):
        for call in (lambda tensor: share_memory_([torch.ones(3), tensor]), host.copy_from, ipcmem.buffer_of):
            with pytest.raises(TypeError, match=f"a {type(tensor).__name__} that has no memory of its own"):
                call(tensor)
    assert not host.stats().used


def add_one(pipe):
    tensor = pipe.recv()
    tensor += 1
    pipe.send(tensor)


@pytest.mark.parametrize("how", ["as this torch can"], indirect=True)
def test_a_pooled_tensor_goes_by_reference_through_plain_multiprocessing(pool, children):
    buffer = pool.zeros(1000, "float32")
    tensor, (worker, pipe) = buffer.torch()[500:], children.talk(add_one)
    pipe.send(tensor)
    back = receive(pipe)
    finish(worker)
    assert back.data_ptr() == tensor.data_ptr() and back.storage_offset() == 500 and buffer.copy_to_host().sum() == 500


@pytest.mark.parametrize("how", ["as this torch can"], indirect=True)
def test_that_holds_if_torch_is_imported_later_and_other_tensors_go_torchs_way(client):
    code = """
import pickle, ipcmem
from multiprocessing.reduction import ForkingPickler
buffer = ipcmem.connect().pool("host").zeros(4)
import torch, ipcmem.torch.multiprocessing
pickle.loads(ForkingPickler.dumps(torch.from_numpy(buffer.numpy()))).fill_(1)
private = torch.zeros(4)
print(buffer.numpy(), b"rebuild_storage_fd" in bytes(ForkingPickler.dumps(private)), buffer.pool.stats().buffers)
"""
    assert python(code).stdout == "[1 1 1 1] True 1\n"


def move_after_a_capture():
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        x += 1
        graph.capture_end()
    with pytest.raises(RuntimeError, match="captured a CUDA graph"):
        share_memory_(x)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["as this torch can"], indirect=True)
def test_gpu_memory_that_others_know_the_address_of_stays(children, cupy):
    finish(children.start(move_after_a_capture))
    with pytest.raises(RuntimeError, match="does not own"):
        share_memory_(torch.from_dlpack(cupy.zeros(4)))
    with pytest.raises(ValueError, match="cannot move in place"):
        share_memory_(torch.zeros(4, device="cuda"), pool="host")
