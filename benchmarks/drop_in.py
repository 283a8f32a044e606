"""Where the drop-in has nothing to gain: tasks with no tensors, and a process's first send."""

import multiprocessing
import os
import tempfile
import time

from harness import Row, in_a_fresh_process, interleave

import ipcmem
from ipcmem import protocol
from ipcmem.settings.sizes import MiB

PEER = "torch.multiprocessing"


def _label_of(row):
    return row["label"]


def _time_pools(client, results):
    import torch.multiprocessing

    import ipcmem.torch.multiprocessing

    os.environ["IPCMEM_ADDRESS"] = client.address
    rows = [{"id": n, "label": n % 10, "path": f"images/{n}.jpg"} for n in range(200_000)]
    labels, workers = list(map(_label_of, rows)), min(4, len(os.sched_getaffinity(0)))

    def milliseconds(pool):
        started = time.perf_counter()
        found = pool.map(_label_of, rows)
        took = time.perf_counter() - started
        assert found == labels
        return took * 1e3

    with (
        ipcmem.torch.multiprocessing.get_context("spawn").Pool(workers) as ours,
        torch.multiprocessing.get_context("spawn").Pool(workers) as theirs,
    ):
        results.put(interleave(15, ours=lambda: milliseconds(ours), theirs=lambda: milliseconds(theirs)))


def pool_map(client):
    ours, theirs = in_a_fresh_process(_time_pools, client).values()
    yield Row("the drop-in's Pool.map over 200,000 small dicts", ours, PEER, theirs, "ms", ours / theirs, at_most=1.1)


def _send_first(module, device, environment, pipe):
    """The imports are done and CUDA is up. It makes a queue, and puts a tensor."""
    import torch

    os.environ.pop("IPCMEM_ADDRESS", None)
    os.environ.update(environment)
    tensor = torch.ones(MiB // 4, device=device)
    assert tensor.sum() == MiB // 4
    started = time.perf_counter()
    (queue := module.get_context("fork").SimpleQueue()).put(tensor)
    pipe.send((time.perf_counter() - started) * 1e3)
    assert not queue.empty() and tensor.sum() == MiB // 4
    if "IPCMEM_TMPDIR" in environment:
        ipcmem.connect()._session.link.call(protocol.Stop())


def _time_first_sends(address, device, results):
    import torch.multiprocessing

    import ipcmem.torch.multiprocessing

    def in_a_new_process(module, **environment):
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(
            target=_send_first, args=(module, device, environment, theirs)
        )
        child.start()
        child.join()
        assert not child.exitcode
        return ours.recv()

    def starting_the_daemon():
        with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:
            return in_a_new_process(ipcmem.torch.multiprocessing, IPCMEM_TMPDIR=directory)

    results.put(
        interleave(
            5,
            running=lambda: in_a_new_process(ipcmem.torch.multiprocessing, IPCMEM_ADDRESS=address),
            starting=starting_the_daemon,
            theirs=lambda: in_a_new_process(torch.multiprocessing),
        )
    )


def first_send(device):
    def benchmark(client):
        running, starting, theirs = in_a_fresh_process(_time_first_sends, client.address, device).values()
        for how, ours in (("with the daemon running", running), ("which starts the daemon", starting)):
            yield Row(f"a process's first send on {device}, {how}", ours, PEER, theirs, "ms", ours / theirs)

    return benchmark
