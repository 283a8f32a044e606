"""Services and executors with GPU arrays, and with kernels in flight."""

import asyncio
import multiprocessing
import time

import pytest

import ipcmem
from tests.gpu import kernels
from tests.support import PATIENCE, MiB, finish, kill, linger, receive, wait_until

pytestmark = pytest.mark.gpu


def add_one_late(tensor):
    kernels.sleep(0.05)
    return tensor.add_(1)


def serve_late(service):
    import torch  # noqa: F401

    service.serve(lambda batch: [add_one_late(tensor) for tensor in batch], batch=2)


def test_tensors_follow_the_work_of_both_sides_and_stay_values(client, children, torch):
    service, sent = client.service(), torch.zeros(MiB, device="cuda")
    server = children.start(serve_late, service)
    assert service.call(sent, PATIENCE).eq(1).all()
    futures = [service.submit(add_one_late(sent)) for _ in range(4)]
    replies = [*(future.result(PATIENCE) for future in futures), asyncio.run(service.acall(add_one_late(sent)))]
    assert [reply.unique().tolist() for reply in replies] == [[2], [3], [4], [5], [6]]
    assert all(reply.is_cuda for reply in replies) and sent.eq(5).all()
    service.shutdown()
    finish(server)


def fill_in_place(service):
    service.serve(lambda buffer: kernels.fill_late(buffer, 7, seconds=0.3) and None)


def test_a_reply_waits_for_the_kernels_that_write_a_shared_buffer(client, gpu_pool, children):
    service, buffer = client.service(), gpu_pool.zeros(MiB)
    children.start(fill_in_place, service)
    assert service.call(buffer, PATIENCE) is None and (buffer.copy_to_host() == 7).all()


def answer_slowly(pipe, service):
    import torch

    def spoil(tensor):
        reply = tensor.zero_() + 9
        torch.cuda.synchronize()
        if pipe.recv():
            kernels.sleep(5)
        return reply

    pipe.send("ready")
    service.serve(spoil)
    linger()


def test_a_server_that_is_killed_in_mid_kernel_is_retried_with_the_request_as_it_was(client, children, torch):
    service, sent = client.service(), torch.ones(MiB, device="cuda")
    server, pipe = children.talk(answer_slowly, service)
    receive(pipe)
    pipe.send(False)
    assert service.call(sent, PATIENCE).eq(9).all()
    future = service.submit(sent)
    pipe.send(True)
    wait_until(lambda: future.running() and service.stats().waiting_to_get)  # its function has returned
    time.sleep(0.1)
    kill(server)
    children.start(serve_late, service)
    assert future.result(PATIENCE).eq(2).all()


def test_a_submitter_waits_for_a_small_gpu_pool(client, make_gpu_pool, children, torch):
    service = client.service(pool=make_gpu_pool(capacity=8 * MiB))
    children.start(serve_late, service)
    futures = [service.submit(torch.full((MiB,), number, device="cuda", dtype=torch.int32)) for number in range(6)]
    assert [future.result(PATIENCE).unique().item() for future in futures] == [1, 2, 3, 4, 5, 6]


def add_one_to_both(tensor, array):
    array += 1
    return add_one_late(tensor), array


@pytest.mark.parametrize("retries", [0, 1])
def test_an_executors_results_stay_on_the_gpu_and_outlive_its_workers(default_daemon, torch, cupy, retries):
    tensor, array = torch.zeros(MiB, device="cuda"), cupy.zeros(MiB)
    with ipcmem.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), retries=retries) as executor:
        results = list(executor.map(add_one_to_both, [tensor] * 3, [array] * 3))
    assert all(first.is_cuda and first.eq(1).all() and cupy.all(second == 1) for first, second in results)
    assert not tensor.any() and not array.any()


def test_a_workers_last_reply_is_sent_before_it_retires(default_daemon, torch):
    with ipcmem.ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        assert executor.submit(add_one_late, torch.zeros(MiB, device="cuda")).result(PATIENCE).eq(1).all()


def test_joblib_carries_gpu_tensors(default_daemon, torch):
    joblib = pytest.importorskip("joblib")
    import ipcmem.joblib  # noqa: F401

    with joblib.parallel_config(backend="ipcmem", n_jobs=2, idle_worker_timeout=0.01):
        results = joblib.Parallel()(joblib.delayed(lambda x: x + 1)(torch.ones(MiB, device="cuda")) for _ in range(2))
    assert all(result.is_cuda and result.eq(2).all() for result in results)
