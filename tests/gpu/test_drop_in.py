"""The drop-in beside other streams: it follows the current one, and its move loses no write."""

import copy
import io
import threading

import pytest

from ipcmem.client.references.reference import locate
from tests.gpu import kernels
from tests.support import KiB, finish, wait_until

torch = pytest.importorskip("torch")
from ipcmem.torch import multiprocessing, share_memory_  # noqa: E402

pytestmark = pytest.mark.gpu


@pytest.fixture
def queue(client, monkeypatch):
    monkeypatch.setenv("IPCMEM_ADDRESS", client.address)
    kernels.sleep(0), fresh(0).add_(1)  # the first launch of any kernel waits for the GPU
    torch.cuda.synchronize()
    yield (queue := multiprocessing.get_context("spawn").Queue())
    vars(queue).clear()  # pytest keeps a fixture until after the check for leaks


def fresh(value):
    return torch.full((64 * KiB,), float(value), device="cuda")


def values(tensor):
    return set(tensor.cpu().tolist())


def has_moved(tensor):
    return locate(tensor.data_ptr()) is not None


def expect(queue, *wanted):
    """torch's own way cannot be read by the sender."""
    assert [values(queue.get()) for _ in wanted] == [{value} for value in wanted]


def test_it_follows_the_current_stream_and_waits_for_no_other(queue):
    busy = torch.cuda.Stream()
    with torch.cuda.stream(busy):
        kernels.sleep(3)
    with torch.cuda.stream(torch.cuda.Stream()):
        kernels.sleep(0.2)
        queue.put(x := fresh(1))
        assert values(queue.get()) == {1}
        kernels.sleep(0.2)
        queue.put(x.fill_(2))
    assert values(queue.get()) == {2} and has_moved(x) and not busy.query()


def test_no_other_stream_waits_for_it(queue):
    kernels.sleep(2)
    queue.put(x := fresh(1))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert values(fresh(2)) == {2}
    assert x.add_(1) is x and not torch.cuda.current_stream().query()
    queue.put(x)
    assert not torch.cuda.current_stream().query() and values(queue.get()) == values(queue.get()) == {2}


def test_a_write_in_flight_on_another_stream_keeps_the_tensor_where_it_is(queue, children):
    sent = []
    for where in ("written there", "made there", "in inference mode"):
        with torch.inference_mode(where == "in inference mode"):
            x = fresh(0)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                kernels.sleep(1)
                sent.append(fresh(5) if where == "made there" else x.fill_(5))
        queue.put(sent[-1])
        torch.cuda.synchronize()
        assert values(sent[-1]) == {5} and not has_moved(sent[-1]), where
    finish(children.start(expect, queue, 5, 5, 5))


def on_a_side_stream(work):
    with torch.cuda.stream(torch.cuda.Stream()):
        work()


def on_another_thread(work):
    (thread := threading.Thread(target=work)).start()
    thread.join()


@pytest.mark.parametrize("elsewhere", [on_a_side_stream, on_another_thread])
@pytest.mark.parametrize("what", ["the tensor", "a view", "a parameter"])
def test_a_later_write_on_another_stream_does_not_overtake_the_move(queue, elsewhere, what):
    x = torch.nn.Parameter(fresh(1), False) if what == "a parameter" else fresh(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if elsewhere is on_another_thread else None):
        kernels.sleep(0.5)
        queue.put(x)
        target = x[:] if what == "a view" else x
        elsewhere(lambda: target.add_(1))
    torch.cuda.synchronize()
    assert values(x) == {2} and has_moved(x) and type(x) in (torch.Tensor, torch.nn.Parameter)


def test_a_tensor_on_its_way_behaves_as_any_other(queue, client):
    def saved(x):
        torch.save(x, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    for use in (saved, copy.deepcopy, lambda x: client.share(x).load(), lambda x: torch.cat([x, x]), torch.from_dlpack):
        with torch.cuda.stream(torch.cuda.Stream()):
            kernels.sleep(0.2)
            queue.put(x := fresh(3))
            assert type(result := use(x)) is torch.Tensor and values(result) == {3}
        wait_until(lambda x=x: type(x) is torch.Tensor)


def test_a_tensor_on_its_way_goes_through_a_pipe_as_itself(queue):
    ours, theirs = multiprocessing.Pipe()
    with torch.cuda.stream(torch.cuda.Stream()):
        kernels.sleep(0.2)
        ours.send(x := fresh(3))
    got = theirs.recv()
    assert type(got) is torch.Tensor and values(got) == {3} and has_moved(x)


def test_the_old_memory_is_not_reused_while_another_stream_reads_it(queue):
    x, result = fresh(1), fresh(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        kernels.sleep(0.5)
        result.copy_(x)
    queue.put(x)
    queue.get()
    others = [fresh(9) for _ in range(16)]
    torch.cuda.synchronize()
    assert values(result) == {1} and has_moved(x) and others


def test_an_exported_storage_stays(queue, cupy, children):
    sent = fresh(2), fresh(2)
    for x, view in zip(sent, (cupy.asarray(sent[0]), cupy.from_dlpack(sent[1])), strict=True):
        with pytest.raises(RuntimeError, match=r"DLPack|other tensors"):
            share_memory_(x)
        queue.put(x)
        x.fill_(4)
        assert set(view.tolist()) == {4} and not has_moved(x)
    finish(children.start(expect, queue, 4, 4))


def test_an_export_waits_for_the_move(queue, cupy):
    x, stream = fresh(2), cupy.cuda.Stream(non_blocking=True)
    kernels.sleep(0.5)
    queue.put(x)
    with stream:
        assert set(cupy.asarray(x).tolist()) == {2}


def test_a_download_in_flight_is_awaited(queue):
    x, target = fresh(7), torch.zeros(64 * KiB, pin_memory=True)
    kernels.sleep(0.3)
    queue.put(target.copy_(x, non_blocking=True))
    assert values(queue.get()) == values(target) == {7}


def test_torchs_own_reducer_names_the_way_out(queue):
    queue.put(x := fresh(1))
    with pytest.raises(RuntimeError, match=r"ipcmem pool.*clone"):
        torch.multiprocessing.reductions.reduce_tensor(x)
