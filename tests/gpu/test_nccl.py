"""Default sends beside real NCCL. Two ranks can share one GPU, over loopback, if each claims a host of its own."""

import contextlib
import multiprocessing
import os
import threading
import time

import pytest

import ipcmem
from tests.gpu import kernels
from tests.support import ROOT, KiB, finish, python, spawn

torch = pytest.importorskip("torch")
dist = torch.distributed
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


def fresh(value):
    return torch.empty(64 * KiB, device="cuda").fill_(value)


def values(array):
    return set(array.cpu().tolist())


class Ranks:
    """Each direction has a group, as in pipeline parallelism, so that a pending receive does not hold up a send."""

    def __init__(self, rank, folder, pipe):
        os.environ.update(LOOPBACK, NCCL_HOSTID=f"rank-{rank}")
        dist.init_process_group("nccl", init_method=f"file://{folder}/store", rank=rank, world_size=2)
        self.there, self.back, self.pipe = dist.new_group(), dist.new_group(), pipe
        self.incoming, self.outgoing = fresh(0), fresh(7)
        for group, sender in ((self.there, 0), (self.back, 1)):
            (
                dist.isend(self.outgoing, 1 - rank, group)
                if rank == sender
                else dist.irecv(self.incoming, 1 - rank, group)
            ).wait()
            torch.cuda.synchronize()
        kernels.sleep(0)

    def answer(self):
        """Once its input has come, or after 5 s without it, so that a deadlock ends."""
        while self.pipe.recv():
            receive, deadline = dist.irecv(self.incoming, 0, self.there), time.monotonic() + 5
            while not (in_time := receive.is_completed()) and time.monotonic() < deadline:
                time.sleep(0.005)
            dist.isend(self.outgoing, 0, self.back)
            torch.cuda.synchronize()
            self.pipe.send(in_time)

    @contextlib.contextmanager
    def pending_receive(self, into=None):
        self.pipe.send(True)
        receive = dist.irecv(self.incoming if into is None else into, 1, self.back)
        try:
            yield
        finally:
            dist.isend(self.outgoing, 1, self.there)
            receive.wait()
            torch.cuda.synchronize()
            in_time = self.pipe.recv()
        assert in_time, "later work waited for the pending receive"


def play(rank, folder, pipe, address, program, prepare):
    ranks = Ranks(rank, folder, pipe)
    prepared = prepare() if prepare else ()
    if rank:
        ranks.answer()
    else:
        os.environ["IPCMEM_ADDRESS"] = address
        program(ranks, *prepared)
        pipe.send(False)


@pytest.fixture
def on_two_ranks(daemon, children, tmp_path):
    def run(program, prepare=None):
        ends = multiprocessing.Pipe()
        for process in [children.start(play, n, tmp_path, ends[n], daemon.address, program, prepare) for n in (0, 1)]:
            finish(process, 240)

    return run


def make_all_calls(ranks):
    from tests.gpu import gpu_calls

    gpu_calls.run_all(os.environ["IPCMEM_ADDRESS"], None, ranks.pending_receive)


@pytest.mark.parametrize("connections", ["8", "1"])
def test_no_call_deadlocks(on_two_ranks, cupy, monkeypatch, connections):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", connections)
    on_two_ranks(make_all_calls)


def within(make_block):
    def run(stream, work):
        with make_block(stream):
            work()

    return run


def between(switch):
    def run(stream, work):
        switch(stream)
        work()
        switch(torch.cuda.default_stream())

    return run


def on_another_thread(stream, work):
    (thread := threading.Thread(target=lambda: (torch.cuda.set_stream(stream), work()))).start()
    thread.join()


def use_each_way_to_switch(ranks):
    client, foreign = ipcmem.connect(), [kernels.side_stream() for _ in range(3)]
    queue, pool = client.queue(), client.pool("cuda:0")
    ways = {
        "torch.cuda.stream": (torch.cuda.Stream, within(torch.cuda.stream)),
        "with torch.cuda.Stream": (torch.cuda.Stream, within(lambda stream: stream)),
        "with torch.Stream": (lambda: torch.Stream(device="cuda"), within(lambda stream: stream)),
        "torch.cuda.set_stream": (torch.cuda.Stream, between(torch.cuda.set_stream)),
        "torch.accelerator.set_stream": (torch.cuda.Stream, between(torch.accelerator.set_stream)),
        "a high priority": (lambda: torch.cuda.Stream(priority=-1), within(torch.cuda.stream)),
        "another thread": (torch.cuda.Stream, on_another_thread),
        "another library's": (lambda: torch.cuda.ExternalStream(int(next(handles))), within(torch.cuda.stream)),
    }
    handles = (stream.handle for stream in foreign)
    for name, (make, run) in ways.items():
        private, pooled, streams = fresh(0), pool.zeros(KiB, "float32").torch(), [make() for _ in range(3)]
        torch.cuda.synchronize()
        with ranks.pending_receive():
            for x, stream in ((pooled, streams[0]), (private, streams[1])):
                run(stream, lambda x=x: (kernels.sleep(0.2), x.fill_(1)))
                queue.put(x)
            run(streams[2], lambda x=private: x.fill_(2))  # one that the send could not know of
            assert values(queue.get()) == values(queue.get()) == {1}, name


def test_the_programs_own_streams_are_still_covered(on_two_ranks):
    on_two_ranks(use_each_way_to_switch)


def fill_on_a_new_stream(x: torch.Tensor, busy: torch.Tensor):
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(50):
            busy = busy @ busy
        x.fill_(1)


def write_through_torchscript(_ranks):
    queue, x, busy = ipcmem.connect().queue(), fresh(0), torch.eye(4096, device="cuda")
    scripted = torch.jit.script(fill_on_a_new_stream)
    for _ in range(3):
        x.fill_(0), torch.cuda.synchronize()
        scripted(x, busy)
        queue.put(x)
        assert values(queue.get()) == {1}


def test_a_stream_that_torchscript_makes_current_is_still_covered(on_two_ranks):
    on_two_ranks(write_through_torchscript)


def write_through_cupy(_ranks):
    import cupy

    client, stream = ipcmem.connect(), cupy.cuda.Stream(non_blocking=True)
    queue, pool = client.queue(), client.pool("cuda:0")
    buffers, lent = [pool.zeros(KiB, "float32") for _ in range(2)], cupy.zeros(KiB, "f4")
    tensors = [fresh(0), fresh(0), buffers[0].torch(), buffers[1].torch(), torch.from_dlpack(lent)]
    views = cupy.asarray(tensors[0]), cupy.from_dlpack(tensors[1]), buffers[0].cupy(), cupy.asarray(tensors[3]), lent
    own = cupy.zeros(KiB, "f4")
    for sent, view in [*zip(tensors, views, strict=True), (own, own)]:
        view.fill(0)
        torch.cuda.synchronize()
        kernels.fill_late(pool.zeros(1), 0, 0.2, kernels.wrap(stream.ptr))
        with stream:
            view.fill(1)
        queue.put([fresh(1), sent])
        assert set(queue.get()[1].tolist()) == {1}


def test_what_another_library_can_write_follows_every_stream(on_two_ranks, cupy):
    on_two_ranks(write_through_cupy)


def expect_sevens(queue):
    assert values(queue.get()) == {7}


def send_what_a_collective_writes(ranks):
    import ipcmem.torch.multiprocessing

    queue, x = ipcmem.torch.multiprocessing.get_context("spawn").Queue(), fresh(0)
    address = x.data_ptr()
    with ranks.pending_receive(into=x):
        queue.put(x)
    assert x.data_ptr() == address and values(x) == {7}
    (reader := spawn.Process(target=expect_sevens, args=(queue,))).start()
    finish(reader)


def test_the_drop_in_does_not_move_a_tensor_that_a_collective_is_writing(on_two_ranks):
    on_two_ranks(send_what_a_collective_writes)


def train_with_ddp_and_fsdp():
    """Both ranks send each step's output while their collectives are in flight."""
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    outputs = []
    for wrap in (torch.nn.parallel.DistributedDataParallel, FullyShardedDataParallel, fully_shard):
        model = wrap(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))).cuda())
        optimizer, queue = torch.optim.SGD(model.parameters(), 0.1), ipcmem.connect().queue()
        for _ in range(3):
            output = model(torch.rand(32, 256, device="cuda"))
            queue.put(output.detach())
            output.square().mean().backward()
            queue.put(output.detach() + 1)
            optimizer.step()
            assert torch.equal(queue.get(), output) and torch.equal(queue.get(), output + 1)
        outputs.append(output.detach())
    return outputs


def send_each(ranks, *outputs):
    queue = ipcmem.connect().queue()
    for output in outputs:
        with ranks.pending_receive():
            queue.put(output)
            assert (queue.get().cpu() == output.cpu()).all()


def test_ddp_and_fsdp_train_and_send(on_two_ranks, daemon, monkeypatch):
    monkeypatch.setenv("IPCMEM_ADDRESS", daemon.address)
    on_two_ranks(send_each, train_with_ddp_and_fsdp)


def test_a_stream_and_a_group_from_before_the_import_are_known(client, tmp_path):
    code = """
import sys, torch
torch.distributed.init_process_group("nccl", init_method=f"file://{sys.argv[2]}/store", rank=0, world_size=1)
x, side = torch.zeros(9, device="cuda").fill_(0), torch.cuda.Stream()
import ipcmem
from tests.gpu import kernels
queue, pending_receive = ipcmem.connect(sys.argv[1]).queue(), kernels.PendingReceive()
with pending_receive():
    kernels.fill_late(ipcmem.connect(sys.argv[1]).pool("cuda:0").empty(1), 0, 0.3, kernels.wrap(side.cuda_stream))
    ipcmem.system.driver.call("cuMemsetD32Async", x.data_ptr(), 1, 9, side.cuda_stream)
    queue.put(x.view(torch.int32))
    assert queue.get().tolist() == [1] * 9
"""
    python(code, client.address, tmp_path, env=LOOPBACK, cwd=ROOT)
