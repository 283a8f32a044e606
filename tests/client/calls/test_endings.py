"""Calls that are given up, and the deaths of callers, servers and the daemon."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import operator
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import ipcmem
from tests.support import (
    PATIENCE,
    Loads,
    MiB,
    finish,
    in_a_child,
    kill,
    kill_server,
    linger,
    pattern,
    receive,
    succeeds,
    suspend,
    wait_until,
)
from tests.support.awkward import die, raise_it, same


def cancel(service, request):
    future = service.submit(request)
    assert not future.running() and future.cancel() and future.cancel()
    assert concurrent.futures.wait([future], 0).done


def time_out(service, request):
    with pytest.raises(TimeoutError, match=r"did not answer within 0\.05 s"):
        service.call(request, 0.05)


def time_out_on_a_loop(service, request):
    with pytest.raises(TimeoutError, match=r"did not answer within 0\.05 s"):
        asyncio.run(service.acall(request, 0.05))


def cancel_on_a_loop(service, request):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(service.acall(request), 0.05))


GIVING_UP = [cancel, time_out, time_out_on_a_loop, cancel_on_a_loop]


@pytest.mark.parametrize("give_up", GIVING_UP)
def test_a_request_that_is_given_up_is_freed_with_no_server(client, host, give_up):
    service = client.service(maxsize=1)
    for _ in range(2):
        give_up(service, pattern(1, MiB))
    wait_until(lambda: not host.stats().used)
    assert not service.stats().items and service.stats().dropped == service.stats().puts


@pytest.mark.parametrize("give_up", GIVING_UP)
def test_nor_does_it_run_if_a_batch_had_taken_it(client, serve_here, give_up):
    batches = []
    service = serve_here(client.service(), lambda batch: batches.append(batch) or batch, batch=3, linger=PATIENCE)
    kept = service.submit("kept")
    give_up(service, "given up")
    later = service.submit("later")
    service.shutdown()
    assert (kept.result(PATIENCE), later.result(PATIENCE)) == ("kept", "later")
    assert [request for batch in batches for request in batch] == ["kept", "later"]


def test_a_call_times_out_while_it_waits_for_room(client):
    service = client.service(maxsize=1)
    future = service.submit(1)
    for give_up in GIVING_UP[1:]:
        give_up(service, 2)
    assert service.stats().puts == 1 and future.cancel()


def test_a_call_that_has_begun_cannot_be_cancelled_and_a_late_reply_reaches_nobody_else(client, serve_here):
    gate = threading.Semaphore(0)
    service = serve_here(client.service(), lambda request: gate.acquire(timeout=PATIENCE) and request)
    future = service.submit("first")
    wait_until(future.running)
    assert not future.cancel()
    with pytest.raises(TimeoutError):
        future.result(0.01)
    gate.release()
    assert future.result(PATIENCE) == "first" and not future.running()

    async def abandon():
        task = asyncio.create_task(service.acall(pattern(1, MiB)))
        while service.stats().gets < 1 or not service.stats().claims:
            await asyncio.sleep(0.005)
        task.cancel()

    asyncio.run(abandon())
    successor = service.submit("in the same cell")
    gate.release(2)
    assert successor.result(PATIENCE) == "in the same cell"


def submit_and_linger(pipe, service, count):
    futures = [service.submit(pattern(number, MiB)) for number in range(count)]
    pipe.send("sent")
    pipe.send([int(future.result().size) for future in futures])
    linger()


def test_a_dead_callers_requests_are_freed_with_no_server_and_the_others_stay(client, host, children, serve_here):
    service, ran = client.service(), []
    caller, pipe = children.talk(submit_and_linger, service, 3)
    receive(pipe)
    future = service.submit("ours")
    kill(caller)
    wait_until(lambda: not host.stats().used)
    assert (service.stats().items, service.stats().dropped) == (1, 3)
    serve_here(service, ran.append)
    assert future.result(PATIENCE) is None and ran == ["ours"]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGCONT])
def test_a_stopped_caller_holds_up_nobody(client, host, children, serve_here, fate):
    service = client.service(maxsize=4)
    caller, pipe = children.talk(submit_and_linger, service, 4)
    receive(pipe)
    suspend(caller.pid)
    serve_here(service, same)
    assert [service.call(number, PATIENCE) for number in range(10)] == list(range(10))
    os.kill(caller.pid, fate)
    if fate == signal.SIGCONT:
        assert receive(pipe) == [MiB] * 4
    else:
        wait_until(lambda: not host.stats().used)


def spoil_and_linger(pipe, service):
    def spoil(array):
        array[:] = 0
        pipe.send("begun")
        linger()

    service.serve(spoil)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_an_ended_servers_request_goes_to_another_as_it_was_sent(client, children, serve_here, ending):
    service = client.service(max_deliveries=2 if ending == signal.SIGKILL else 1)
    future = service.submit(pattern(1, 5 * MiB))
    server, pipe = children.talk(spoil_and_linger, service)
    receive(pipe)
    serve_here(service, same)
    os.kill(server.pid, ending)
    assert np.array_equal(future.result(PATIENCE), pattern(1, 5 * MiB))


def serve_until_poisoned(service, **options):
    service.serve(lambda request: die() if "poison" in request else request, **options)


def test_a_request_that_kills_each_server_fails_even_if_none_is_left(client, children):
    service = client.service("fragile", max_deliveries=2)
    for ask in (service.call, lambda request: service.submit(request).result()):
        for _ in range(2):
            children.start(serve_until_poisoned, service)
        with pytest.raises(ipcmem.WorkerDied, match=r'"fragile" .* died in each of 2 deliveries'):
            ask("poison")
    service.delete()


def serve_batches(service):
    serve_until_poisoned(service, batch=3)


def test_a_death_in_a_batch_costs_only_the_guilty_request(client, children):
    service = client.service(max_deliveries=1)
    futures = [service.submit(request) for request in ("first", "poison", "last")]
    for _ in range(2):
        children.start(serve_batches, service).join(PATIENCE)
    children.start(serve_batches, service)
    assert isinstance(futures[1].exception(PATIENCE), ipcmem.WorkerDied)
    assert [futures[0].result(PATIENCE), futures[2].result(PATIENCE)] == ["first", "last"]


def test_a_function_that_exits_ends_its_server_and_counts_as_a_death(client):
    service = client.service(max_deliveries=1)
    future = service.submit(SystemExit(3))
    with pytest.raises(SystemExit):
        service.serve(raise_it)
    assert isinstance(future.exception(PATIENCE), ipcmem.WorkerDied)


def interrupt_once(marks):
    if marks.numpy()[0] == 0:
        marks.numpy()[0] = 1
        signal.raise_signal(signal.SIGINT)
        time.sleep(PATIENCE)
    return "loaded"


def load_through_ctrl_c(service, marks):
    future = service.submit(marks)
    with contextlib.suppress(KeyboardInterrupt):
        future.result()
    assert future.result() == "loaded" and marks.numpy()[0] == 1


def test_ctrl_c_while_a_result_is_loaded_does_not_cost_it(client, host, children, serve_here):
    def answer(marks):
        time.sleep(0.2)  # so that the caller is waiting, and loads it itself
        return Loads(interrupt_once, marks)

    finish(children.start(load_through_ctrl_c, serve_here(client.service(), answer), host.zeros(1)))


def test_ctrl_c_at_any_call_in_a_cancellation_leaves_the_future_waiting_or_cancelled(client):
    service = client.service()
    for step in itertools.count():
        future, events = service.submit(1), itertools.count()

        def interrupt(frame, event, argument, events=events, step=step):
            if event in ("call", "return") and next(events) == step:
                raise KeyboardInterrupt
            return interrupt

        try:
            sys.settrace(interrupt)
            future.cancel()
            break
        except KeyboardInterrupt:
            assert service.stats().items or concurrent.futures.wait([future], 0).done
        finally:
            sys.settrace(None)
            future.cancel()
    assert step > 3


def test_a_forked_child_makes_its_own_calls_and_leaves_its_parents_alone(client, serve_here):
    service = client.service()
    future = service.submit(1)

    def child():
        assert not future.cancel() and service.submit(2).result(PATIENCE) == -2 == service.call(2, PATIENCE)

    pid = in_a_child(child)
    wait_until(lambda: service.stats().items == 2)
    serve_here(service, operator.neg)
    assert succeeds(pid) and future.result(PATIENCE) == -1


def test_a_new_server_of_the_daemons_keeps_the_name_and_the_calls(mortal):
    client = ipcmem.connect(mortal.address)
    future = client.service("kept", maxsize=5).submit(pattern(1, MiB))
    kill_server(mortal)
    with pytest.raises(ipcmem.SettingsConflict):
        client.service("kept", maxsize=6)
    (service := client.service("kept")).shutdown()
    service.serve(same)
    assert np.array_equal(future.result(PATIENCE), pattern(1, MiB))


@pytest.mark.unaudited("it kills the daemon")
def test_every_call_ends_with_the_daemon(own_daemon):
    client = ipcmem.connect(own_daemon.address)
    service, idle = client.service(maxsize=3), client.service()
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        futures = [service.submit(1), threads.submit(service.call, 2), threads.submit(asyncio.run, service.acall(3))]
        wait_until(lambda: service.stats().items == 3)
        futures += [threads.submit(service.submit, 4), threads.submit(asyncio.run, service.acall(5))]
        futures += [threads.submit(client.service().submit(6).result), threads.submit(idle.serve, same)]
        os.kill(own_daemon.pid, signal.SIGKILL)
        assert [type(future.exception(PATIENCE)) for future in futures] == [ipcmem.DaemonUnavailable] * 7
    with pytest.raises(ipcmem.DaemonUnavailable):
        service.submit(7)
