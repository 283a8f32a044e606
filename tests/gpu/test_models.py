"""Mirrors, uploads and checkpoints, where only a GPU can show it. `tests/torch/mirrors` has the rest."""

import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ipcmem
from ipcmem.client.references.reference import locate
from ipcmem.system import driver
from tests.gpu import kernels
from tests.support import MiB, finish, kill, linger, pattern, receive, wait_until

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from ipcmem.backing import virtual  # noqa: E402
from ipcmem.torch import Mirror, share_module  # noqa: E402

pytestmark = pytest.mark.gpu
POOLS = ["host", "pinned", "cuda:0"]


@pytest.fixture(autouse=True)
def empty_store(client):
    yield
    client.store.clear()


def published(client, pool):
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.LayerNorm(512), nn.Linear(512, 8)).cuda().eval()
    share_module(client, "model", model, pool=pool)
    return model


def captured(module, x):
    """A function that replays a graph of it."""
    module(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = module(x)
    return lambda: (graph.replay(), result.clone())[1]


def check_after_each_step(client, pool, prepare, is_exact):
    with torch.no_grad():
        model, x = published(client, pool), torch.rand(4, 256, device="cuda")
        mirror = Mirror(client, "model")
        run = prepare(mirror.module, x)

        def check():
            torch.testing.assert_close(run(), model(x), rtol=0, atol=0 if is_exact else 1e-3)

        for is_asleep in (False, True, False):
            check()
            mirror.sleep()
            other = torch.full((8 * MiB,), 7, device="cuda")  # may take the very memory
            mirror.wake()
            check()
            if is_asleep:
                mirror.sleep()
            model = published(client, pool)
            assert mirror.refresh()
            mirror.wake()
        check()
        assert (other == 7).all()


@pytest.mark.parametrize("pool", POOLS)
def test_a_captured_graph_is_right_after_each_step(client, pool):
    check_after_each_step(client, pool, captured, True)


class Cached(nn.Linear):
    def forward(self, x):
        if not hasattr(self, "table"):
            self.table = torch.arange(1024.0, device=x.device)
        return super().forward(x) + self.table


def test_a_cache_that_a_graph_reads_outlives_a_refresh_that_drops_it(client):
    with torch.no_grad():
        share_module(client, "model", Cached(8, 1024))
        mirror, x = Mirror(client, "model"), torch.rand(8, device="cuda")
        replay = captured(mirror.module, x)
        (model := Cached(8, 1024)).step = 1
        share_module(client, "model", model)
        assert mirror.refresh() and not hasattr(mirror.module, "table")
        others = [torch.full((1024,), 7.0, device="cuda") for _ in range(64)]  # would take its memory
        assert torch.equal(replay(), model.cuda()(x)) and (others[-1] == 7).all()


def test_weights_of_mixed_dtypes_are_cast_within_the_gpu(client):
    def make():
        return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))

    client.store["model"] = state = make().cuda().state_dict()
    module = make()
    module[0].bfloat16(), module[2].double()
    for name, weight in Mirror(client, "model", module).module.state_dict().items():
        assert torch.equal(weight, state[name].to(weight.dtype))


def run_compiled(client, mode):
    from torch._dynamo.utils import counters

    def prepare(module, x):
        compiled = torch.compile(module, mode=mode)
        return lambda: compiled(x).clone()

    torch._inductor.config.compile_threads = 1
    check_after_each_step(client, "pinned", prepare, False)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.timeout(300)
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_module_is_right_after_each_step(client, children, mode):
    finish(children.start(run_compiled, client, mode), 280)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("step", ["refresh", "sleep", "drop"])
def test_queued_work_keeps_the_weights_that_it_was_given(client, pool, step):
    model, x, side = published(client, pool), torch.rand(4, 256, device="cuda"), torch.cuda.Stream()
    mirror, wanted = Mirror(client, "model"), model(x)
    newer = published(client, pool)
    with torch.cuda.stream(side), torch.no_grad():
        mirror.module(x)
        torch.cuda.synchronize()
        kernels.sleep(0.3)
        before = mirror.module(x)
        if step == "refresh":
            assert mirror.refresh() and (pool == "host" or not side.query())
            assert torch.equal(mirror.module(x), newer(x))
    if step == "sleep":
        mirror.sleep()
    address = mirror.module[0].weight.data_ptr()
    del mirror
    assert step != "drop" or not side.query()
    side.synchronize()
    assert torch.equal(before, wanted)
    # The driver can crash if we ask while that thread unmaps the address.
    wait_until(lambda: all(each.name != "ipcmem-mirror" for each in threading.enumerate()) and not is_mapped(address))


def is_mapped(address):
    result, handle = driver.api().cuMemRetainAllocationHandle(address)
    if not result:
        driver.call("cuMemRelease", handle)
    return not result


def test_a_version_stays_while_a_copy_from_it_is_queued(client):
    model, x = published(client, "pinned"), torch.rand(4, 256, device="cuda")
    mirror, side = Mirror(client, "model"), torch.cuda.Stream()
    module, wanted = mirror.module, model(x)
    mirror.sleep()
    with torch.cuda.stream(side):
        kernels.sleep(0.5)
        mirror.wake()
    client.store.clear()
    del mirror
    for buffer in [client.pool("pinned").empty(sum(each.nbytes for each in model.parameters())) for _ in range(20)]:
        buffer.numpy()[:] = 0
    side.synchronize()
    assert torch.equal(module(x), wanted)


def test_a_wake_that_finds_no_memory_sleeps_on(client, monkeypatch):
    """Other tests share the GPU, so it asks for more than any has instead of filling this one."""
    model, x = published(client, "pinned"), torch.rand(4, 256, device="cuda")
    mirror, new_handle = Mirror(client, "model"), virtual.new_handle
    mirror.sleep()
    assert not is_mapped(mirror.module[0].weight.data_ptr())
    with monkeypatch.context() as patch:
        patch.setattr(virtual, "new_handle", lambda _, gpu: new_handle(1 << 40, gpu))
        with pytest.raises(ipcmem.PoolExhausted, match=r"a mirror needs 2 MiB for its weights, but cuda:0 has .* free"):
            mirror.wake()
    with pytest.raises(RuntimeError, match="asleep"):
        mirror.module(x)
    mirror.wake()
    assert torch.equal(mirror.module(x), model(x))


def test_a_mirror_refuses_during_a_capture_and_may_be_dropped_in_one(client):
    published(client, "pinned")
    mirror, dropped, x = Mirror(client, "model"), Mirror(client, "model"), torch.ones(4, device="cuda")
    published(client, "pinned")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x += 1
        for step in (mirror.sleep, mirror.wake, mirror.refresh):
            with pytest.raises(RuntimeError, match="during a CUDA graph capture"):
                step()
        del dropped
    graph.replay()
    assert x.tolist() == [2] * 4 and not mirror.asleep and mirror.refresh()


@pytest.mark.filterwarnings("error")  # cuDNN warns of weights that it must copy at each call
@pytest.mark.parametrize("is_whole", [True, False])
def test_an_lstms_weights_stay_flat_and_in_the_mirror(client, is_whole):
    def publish():
        model = nn.LSTM(64, 128, 2).cuda()
        share_module(client, "model", model) if is_whole else client.store.put("model", model.state_dict())
        return model

    publish()
    mirror, x = Mirror(client, "model", nn.LSTM(64, 128, 2).cuda()), torch.rand(5, 3, 64, device="cuda")
    mirror.module.cuda().flatten_parameters()
    model = publish()
    assert mirror.refresh() and torch.allclose(mirror.module(x)[0], model(x)[0], atol=1e-5)


def store_behind_a_slow_kernel(pipe, client):
    published(client, "pinned")
    model = published(client, "pinned")
    torch.cuda.synchronize()
    pipe.send(model(torch.ones(256, device="cuda")).tolist())
    pipe.recv()
    with torch.no_grad():
        model[0].weight.zero_()
    kernels.sleep(4)
    pipe.send(share_module(client, "model", model, pool="pinned"))
    linger()


def test_a_publisher_that_dies_under_its_copy_leaves_the_old_version(client, children):
    publisher, pipe = children.talk(store_behind_a_slow_kernel, client)
    wanted, mirror = receive(pipe), Mirror(client, "model")
    pipe.send(None)
    assert receive(pipe) > mirror.version
    with ThreadPoolExecutor(1) as executor:
        refreshed = executor.submit(mirror.refresh)
        kill(publisher)
        assert not refreshed.result()
    assert mirror.module(torch.ones(256, device="cuda")).tolist() == wanted


def mirror_a_large_value(client):
    from ipcmem.client.session.segments import SegmentMapping

    with torch.device("meta"):
        module = nn.ParameterList(torch.empty(32 * MiB) for _ in range(6))
    order, register, copy = [], SegmentMapping.register, torch.Tensor.copy_
    SegmentMapping.register = lambda *arguments: (order.append("pin"), register(*arguments))[1]
    torch.Tensor.copy_ = lambda *arguments, **options: (order.append("copy"), copy(*arguments, **options))[1]
    Mirror(client, "model", module)
    assert order == ["pin", "copy", "copy"] * 3
    assert [(weight.min().item(), weight.max().item()) for weight in module] == [(n, n) for n in range(6)]


def test_a_large_value_goes_to_new_segments_and_back(client):
    state = [torch.full((32 * MiB,), float(n), device="cuda") for n in range(5)]
    for pool, stream in ("pinned", None), ("pinned", torch.cuda.current_stream()), ("host", None):
        kernels.sleep(0.2)
        client.store.put(f"{pool} {stream}", [tensor.add_(1) for tensor in state], pool=pool, stream=stream)
        wanted = [tensor[0].clone() for tensor in state]
        for tensor in state:
            tensor.add_(10)
        found = client.store[f"{pool} {stream}"]
        assert all((tensor.cuda() == value).all() for tensor, value in zip(found, wanted, strict=True))


def test_the_first_use_of_a_large_value_pins_each_segment_while_the_last_is_copied(client, children):
    state = {str(n): torch.full((32 * MiB,), float(n), device="cuda") for n in range(6)}
    ordered = sorted(state.values(), key=torch.Tensor.data_ptr)
    client.store.put("model", {str(n): tensor.fill_(n) for n, tensor in enumerate(ordered)}, pool="pinned")
    finish(children.start(mirror_a_large_value, client))


# Uploads


def arrays(seed):
    sizes = [70 * MiB + 3, 1, 4 * MiB, 4 * MiB - 1, 4 * MiB + 1, 0, *[1000] * 300, 33 * MiB]
    whole = torch.from_numpy(pattern(seed, sum(sizes) + len(sizes)))
    return [part[1:] for part in whole.split([size + 1 for size in sizes])]


def test_host_arrays_of_every_size_reach_the_gpu_from_several_threads(client):
    def upload(seed):
        for _ in range(3):
            sent = [*arrays(seed), torch.full((MiB,), seed).pin_memory()]
            client.store.put(str(seed), sent, pool="cuda:0")
            assert all(torch.equal(a.cpu(), b) for a, b in zip(client.store[str(seed)], sent, strict=True))

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(upload, range(3)))


def test_a_mapped_file_reaches_the_gpu_with_no_wait_for_other_streams(client, device, tmp_path, pending_receive):
    (wanted := np.tile(pattern(1, 3 * MiB + 5), 100)).tofile(tmp_path / "file")
    mapped, stream = np.memmap(tmp_path / "file", mode="c"), torch.cuda.Stream()
    device.copy_from(wanted[:100])
    with pending_receive():
        buffer = device.copy_from(mapped, stream=stream)
    assert np.array_equal(buffer.copy_to_host(), wanted)
    for array in (mapped, wanted):
        array[200 * MiB] += 1  # which the file does not have
    client.store.put("parts", [torch.from_numpy(part[1:]) for part in np.split(mapped, 10)], pool=device)
    for found, part in zip(client.store["parts"], np.split(wanted, 10), strict=True):
        assert np.array_equal(found.cpu().numpy(), part[1:])


def interrupt_uploads(client):
    def interrupt(*_):
        raise KeyboardInterrupt

    sent = {"a": torch.arange(300 * MiB, dtype=torch.int32)}
    client.store.put("value", sent, pool="cuda:0")
    signal.signal(signal.SIGALRM, interrupt)
    for delay in (0.002, 0.005, 0.01, 0.02):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            client.store.put("value", sent, pool="cuda:0")
            time.sleep(5)
        assert torch.equal(client.store["value"]["a"].cpu(), sent["a"])


def test_ctrl_c_in_an_upload_leaves_a_whole_value(client, children):
    finish(children.start(interrupt_uploads, client))


# Checkpoints


def test_a_checkpoint_on_a_side_stream_holds_up_no_other(client):
    state = [torch.full((size,), 1.0, device="cuda") for size in (1, 1000, MiB, 4 * MiB) for _ in range(3)]
    state.append(torch.ones(100, 100, device="cuda")[:, ::2])
    side, x = torch.cuda.Stream(), torch.ones(4, device="cuda")
    for _ in range(2):  # the memory is made, and the kernels are loaded
        torch.cuda.synchronize()
        client.store.put("checkpoint", state, pool="pinned", stream=side)
        x.sum().item()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        kernels.sleep(1)
    client.store.put("checkpoint", state, pool="pinned", stream=side)
    assert x.sum().item() == 4 and not side.query()
    torch.cuda.current_stream().wait_stream(side)
    for tensor in state:
        tensor += 1
    stored = client.store["checkpoint"]
    assert all(tensor.is_pinned() and (tensor == 1).all() for tensor in stored)


def test_checkpoints_that_follow_at_once_take_two_copies(client):
    state, side = [torch.ones(8 * MiB - 128 * n, device="cuda") for n in range(33)], torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    for _ in range(6):
        with torch.cuda.stream(side):
            kernels.sleep(0.1)
        client.store.put("checkpoint", state, pool="pinned", stream=side)
    assert len({locate(tensor.data_ptr())[0].name for tensor in client.store["checkpoint"]}) > 1
    assert client.pool("pinned").stats().reserved <= 2.05 * sum(tensor.nbytes for tensor in state)
