"""Sends that name their stream, and what ipcmem does beside the program's other streams."""

import asyncio
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ipcmem
from ipcmem.client.fences import tending
from ipcmem.client.gpu.contexts import declare_capture
from ipcmem.system import driver
from tests.gpu import fence_report, kernels
from tests.support import KiB, finish, python, wait_until

pytestmark = pytest.mark.gpu
CALLS = ["put", "put_nowait", "aput", "publish", "apublish", "share", "store.put"]


def send(client, call, obj, **options):
    """Returns the function that receives it."""
    if call == "share":
        shared = client.share(obj, **options)
        return lambda: pickle.loads(pickle.dumps(shared))
    if call == "store.put":
        client.store.put("value", obj, **options)
        return lambda: client.store.pop("value")
    channel = client.topic() if "publish" in call else client.queue()
    reader = channel.subscribe() if "publish" in call else channel
    result = getattr(channel, call)(obj, **options)
    if result is not None:
        asyncio.run(result)
    return reader.get


def values(array):
    return set(array.cpu().numpy().ravel().tolist())


@pytest.fixture
def x(torch):
    kernels.sleep(0)
    return torch.zeros(64, KiB, device="cuda").fill_(0)  # the first launch of any kernel waits for the GPU


@pytest.mark.parametrize("call", CALLS)
def test_a_send_follows_its_stream_and_touches_no_other(client, device, torch, x, pending_receive, call):
    pooled, side = device.zeros(KiB, "float32").torch(), torch.cuda.Stream()
    with pending_receive():
        with torch.cuda.stream(side):
            kernels.sleep(0.2)
            x.fill_(1), pooled.fill_(1)
        receive = send(client, call, [x[:9], x[10:, ::2], pooled], stream=side)
        with torch.cuda.stream(side):
            x.fill_(2)
        assert [values(part) for part in receive()] == [{1}] * 3


def test_a_slow_streams_send_holds_up_no_other(client, torch, x):
    slow, quick, queues = torch.cuda.Stream(), torch.cuda.Stream(), [client.queue(), client.queue()]
    torch.cuda.synchronize()
    with torch.cuda.stream(slow):
        kernels.sleep(3)
    for queue, stream in zip(queues, (slow, quick), strict=True):
        queue.put(x, stream=stream)
    assert values(queues[1].get()) == {0} and not slow.query()


def test_threads_send_on_streams_of_their_own_and_the_counters_are_used_again(client, torch, x):
    def work(number):
        queue, own = client.queue(), torch.empty_like(x)
        for turn in range(40):
            stream = kernels.side_stream()
            with torch.cuda.stream(torch.cuda.ExternalStream(int(stream.handle))):
                own.fill_(number * 100 + turn)
                queue.put(own, stream=int(stream.handle) if turn % 2 else stream)
            assert values(queue.get()) == {number * 100 + turn}

    before = len(client._session.fencers)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert len(client._session.fencers) <= before + 70


@pytest.mark.parametrize("call", ["put", "aput"])
@pytest.mark.parametrize("is_postponed", [False, True])
def test_the_per_thread_stream_is_the_callers(client, device, torch, cupy, x, call, is_postponed):
    from cuda.core import PER_THREAD_DEFAULT_STREAM as stream
    from cuda.core import Device

    def work(value):
        Device(0).set_current()
        buffer = device.zeros(KiB)
        kernels.fill_late(buffer, value, 0.3, stream)
        driver.call("cuMemsetD32Async", x.data_ptr(), value, x.numel(), driver.PER_THREAD_STREAM)
        declare_capture(is_postponed)
        try:
            return send(client, call, [buffer, x.view(torch.int32)], stream=cupy.cuda.Stream.ptds)
        finally:
            declare_capture(-is_postponed)

    torch.cuda.synchronize()
    for value in (1, 2):
        with ThreadPoolExecutor(1) as thread:
            buffer, private = thread.submit(work, value).result()()
        assert set(buffer.copy_to_host()) == values(private) == {value}


def test_a_buffer_with_a_stream_of_its_own_follows_both(client, device):
    own, named, queue = kernels.side_stream(), kernels.side_stream(), client.queue()
    for seconds in ((0.4, 0), (0, 0.4)):
        buffer = device.zeros(2 * KiB, stream=own)
        kernels.fill_late(buffer[:KiB], 1, seconds[0], own)
        kernels.fill_late(buffer[KiB:], 1, seconds[1], named)
        queue.put(buffer, stream=named)
        assert queue.get().copy_to_host().all()


@pytest.mark.parametrize("call", CALLS)
def test_what_is_no_stream_is_refused_and_nothing_is_sent(client, device, torch, cupy, x, call):
    (closed := kernels.side_stream()).close()
    blank = np.zeros(KiB)
    wrong = [True, "cuda", 1.0, -1, 7, 1 << 70, x, x.data_ptr(), blank.ctypes.data, closed, device.zeros(1)]
    for stream in [*wrong, cupy.empty(1).data, torch.cuda.Stream, torch.cuda.Event(), torch.Stream(device="cpu")]:
        with pytest.raises((TypeError, ValueError), match="stream must be"):
            send(client, call, x, stream=stream)
    assert "value" not in client.store


def test_every_librarys_streams_are_taken(client, torch, cupy, x):
    core, queue = kernels.side_stream(), client.queue()
    for stream in (core, core.handle, torch.Stream(device="cuda"), cupy.cuda.Stream(), cupy.cuda.Stream.null, 0, 1):
        queue.put(x, stream=stream)
        assert values(queue.get()) == {0}


DOWNLOADS = {
    "tensor": lambda host: host,
    "small": lambda host: host[0, :9],
    "strided": lambda host: host[:, ::2],
    "numpy": lambda host: host.numpy(),
    "small numpy": lambda host: host.numpy()[0, :9],
    "out of band": lambda host: pickle.PickleBuffer(host.numpy()[0, :9]),
    "negated": lambda host: host._neg_view(),
}


@pytest.mark.parametrize("call", ["put", "aput", "share", "store.put", "copy_from"])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_download_in_flight_is_awaited(client, host, torch, x, call, is_named):
    side, target = torch.cuda.Stream(), torch.zeros(x.shape, pin_memory=True)
    for value, (kind, view) in enumerate(DOWNLOADS.items(), 1):
        with torch.cuda.stream(side):
            kernels.sleep(0.1)
            target.copy_(x.fill_(value), non_blocking=True)
        options = {"stream": side} if is_named else {}
        got = (
            host.copy_from(view(target), **options)
            if call == "copy_from"
            else send(client, call, view(target), **options)()
        )
        got = got.resolve_neg() if isinstance(got, torch.Tensor) else got
        got = np.frombuffer(got, "f4") if kind == "out of band" else np.asarray(got)
        assert (abs(got) == value).all(), kind


def test_a_conjugated_tensor_is_read_on_the_named_stream(client, torch):
    x, side, queue = (
        torch.zeros(KiB, dtype=torch.complex64, device="cuda").fill_(0),
        torch.cuda.Stream(),
        client.queue(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        kernels.sleep(0.3)
        x.fill_(1j)
    queue.put([x.conj(), x.conj().imag], stream=side)
    assert [set(part.tolist()) for part in queue.get()] == [{-1j}, {-1}]


def test_copy_from_follows_every_stream_by_default(device, torch, x):
    with torch.cuda.stream(torch.cuda.Stream()):
        kernels.sleep(0.3)
        x.fill_(1)
    assert device.copy_from(x).copy_to_host().all()


def test_memory_that_was_sent_on_one_stream_is_recycled_after_all(client, make_gpu_pool, torch):
    pool, queue = make_gpu_pool(capacity=64 * KiB), client.queue()
    other = kernels.fill_late(buffer := pool.zeros(64 * KiB), 1, seconds=0.5)
    queue.put(buffer, stream=torch.cuda.current_stream())
    del buffer
    queue.get()
    assert not pool.zeros(64 * KiB, timeout=60).copy_to_host().any() and not kernels.is_busy(other)


def capture_on_the_per_thread_stream(device):
    word, cu = device.zeros(4), driver.api()
    kernels.side_stream()
    for mode in cu.CUstreamCaptureMode:
        buffers = [device.zeros(KiB), device.zeros(KiB)]
        driver.call("cuStreamBeginCapture", driver.PER_THREAD_STREAM, mode)
        driver.call("cuMemsetD32Async", word.ptr, 0, 1, driver.PER_THREAD_STREAM)
        buffers.pop()
        (thread := threading.Thread(target=buffers.pop)).start()
        thread.join()
        time.sleep(0.2)  # the background thread gets its chance to ruin it
        driver.call("cuStreamEndCapture", driver.PER_THREAD_STREAM)
        wait_until(lambda: device.stats().buffers == 1)


def test_a_capture_on_the_per_thread_stream_survives_drops(device, children):
    finish(children.start(capture_on_the_per_thread_stream, device))


@pytest.mark.parametrize("waits_on_the_cpu", [False, True])
def test_a_send_that_is_held_up_says_why_once(client, device, x, monkeypatch, caplog, waits_on_the_cpu):
    monkeypatch.setattr(tending, "HELD_UP_SECONDS", 0.2)
    monkeypatch.setattr(client._session.fences.tender, "_has_explained", False)
    queue, buffer = client.queue(), device.zeros(KiB)
    ipcmem.synchronize()
    caplog.clear()
    kernels.fill_late(buffer, 1, seconds=1.5)
    if waits_on_the_cpu:
        device.copy_from(x)
    else:
        queue.put(x), queue.put(buffer)
        queue.get()
    assert ["stream=" in record.message for record in caplog.records] == [True]


def test_a_failed_test_would_report_its_pending_fence_and_busy_stream(client, torch, x):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        kernels.sleep(1.5)
    client.share(x, stream=side)
    report, fencer = fence_report.describe(), client._session.fences.lease(side).fencer
    assert f"on stream {side.cuda_stream:#x}: reached {fencer.issued - 1}, issued {fencer.issued}" in report
    assert f"stream {side.cuda_stream:#x} of cuda:0, the program's: busy" in report


def test_strided_and_many_arrays_arrive_where_the_driver_may_not_compile(client, cupy):
    code = """
import sys, cupy, numpy as np, ipcmem
from ipcmem.client.memory import copying
client, values = ipcmem.connect(sys.argv[1]), np.random.default_rng(0).integers(0, 250, (3, 11, 16, 37), "i2")
cuts = [np.s_[:], np.s_[..., ::2], np.s_[:, ::-1, 3:9], np.s_[1:, 2, ::3, ::-5], np.s_[..., 7]]
sent = [cupy.asarray(values)[cut] for cut in cuts]
wanted = [values[cut] for cut in cuts]
sent.append(cupy.asarray(values).transpose(3, 1, 2, 0)[::2]), wanted.append(values.transpose(3, 1, 2, 0)[::2])
for array, got, expected in zip(sent, client.share(sent).load(), wanted, strict=True):
    assert np.array_equal(client.pool("host").copy_from(got).numpy(), expected)
    assert np.array_equal(client.pool("cuda:0").copy_from(array).copy_to_host(), expected)
assert not copying.kernel(0)
"""
    python(code, client.address, env={"CUDA_DISABLE_PTX_JIT": "1", "CUDA_CACHE_DISABLE": "1"})


def test_a_bare_cuda_means_the_current_device(client, torch, x, monkeypatch):
    assert client.pool("cuda") is client.pool("cuda:0")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 63)
    for name in (
        lambda: client.pool("cuda"),
        lambda: client.queue(pool="cuda"),
        lambda: client.register_pool("p", device=torch.device("cuda")),
    ):
        with pytest.raises(ipcmem.CudaUnavailable, match="no cuda:63"):
            name()


def test_a_missing_capability_is_named_or_done_without(client, monkeypatch):
    from ipcmem.cli import doctor

    attribute, missing = driver.attribute, "READ_ONLY_HOST_REGISTER_SUPPORTED"
    assert [finding.verdict for finding in doctor._capabilities()] == ["ok"] * len(driver.devices())
    monkeypatch.setattr(driver, "attribute", lambda name, gpu: name != missing and attribute(name, gpu))
    assert missing in next(doctor._capabilities()).text
    with pytest.raises(ipcmem.CudaUnavailable, match=missing):
        driver.require(0, missing)
    source = client.register_pool("p", kind="pinned").copy_from(np.ones(KiB, "u1")).as_readonly()
    kernels.copy_late(target := client.pool("cuda:0").zeros(KiB), source, seconds=0)
    assert target.copy_to_host().all()
    assert f"{source._reference.expose(True).address:x}-" in "".join(
        line for line in Path("/proc/self/maps").read_text().splitlines() if " r--s " in line
    )


def run_all_calls_on_a_named_stream(address):
    import torch

    from tests.gpu import gpu_calls

    gpu_calls.run_all(address, torch.cuda.current_stream(), kernels.PendingReceive())


@pytest.mark.timeout(300)
@pytest.mark.parametrize("connections", ["8", "1"])
def test_no_call_holds_up_work_that_a_receive_waits_for(daemon, children, torch, cupy, monkeypatch, connections):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", connections)
    finish(children.start(run_all_calls_on_a_named_stream, daemon.address), 240)


def test_the_pending_receive_catches_a_send_that_joins_all_streams(client, x, pending_receive):
    with pytest.raises(AssertionError, match="deadlock"), pending_receive():
        client.share(x)
