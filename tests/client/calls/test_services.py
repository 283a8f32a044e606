"""Requests, replies, batches and errors."""

import asyncio
import concurrent.futures
import json
import operator
import threading

import numpy as np
import pytest

import ipcmem
from tests.support import PATIENCE, KiB, Loads, MiB, churn, cli, finish, free_port, holds, pattern, scrape, wait_until
from tests.support.awkward import OUTCOMES, assert_reports, make_trouble, raise_it, same

ASKS = {
    "call": lambda service, request: service.call(request, PATIENCE),
    "submit": lambda service, request: service.submit(request).result(PATIENCE),
    "submit among others": lambda service, request: [service.submit(each) for each in (request, 0)][0].result(PATIENCE),  # noqa: RUF015
    "acall": lambda service, request: asyncio.run(service.acall(request, PATIENCE)),
}


@pytest.fixture(params=ASKS)
def ask(request):
    return ASKS[request.param]


def serve_by_name(address, name):
    ipcmem.connect(address).service(name).serve(operator.neg)


def call_by_name(address, name, number):
    assert ipcmem.connect(address).service(name).call(number) == -number


def test_unrelated_programs_start_in_any_order(client, children):
    early = children.start(call_by_name, client.address, "negate", 1)
    service = client.service("negate")
    wait_until(lambda: service.stats().items)
    server = children.start(serve_by_name, client.address, "negate")
    finish(early)
    finish(children.start(call_by_name, client.address, "negate", 2))
    service.shutdown()
    finish(server)
    stats = service.stats()
    assert (stats.puts, stats.gets, stats.dropped, service.name) == (2, 2, 0, "negate")
    service.delete()


@pytest.mark.parametrize("size", [16, 64 * KiB, 5 * MiB])
def test_arrays_are_values_both_ways(client, serve_here, ask, size):
    kept = []

    def add_one(array):
        array += 1
        kept.append(array)
        return array

    sent = pattern(1, size)
    reply = ask(serve_here(client.service(), add_one), sent)
    kept[0][:] = 0
    assert np.array_equal(sent, pattern(1, size)) and np.array_equal(reply, sent + 1) and reply.flags.writeable
    kept.clear()


def test_a_request_is_as_it_was_at_the_submit(client, serve_here):
    service, array = client.service(), np.zeros(MiB, np.uint8)
    future = service.submit(array)
    array += 1
    serve_here(service, np.max)
    assert future.result(PATIENCE) == 0


def test_a_buffer_is_the_same_bytes_both_ways(client, pool, serve_here, ask):
    buffer = pool.copy_from(pattern(1))
    reply = ask(serve_here(client.service(), same), {"buffer": buffer})["buffer"]
    assert reply.ptr == buffer.ptr and holds(reply, 1)


def test_requests_go_into_the_services_pool(client, make_pool, torch, serve_here):
    pool = make_pool()
    service = client.service(pool=pool)
    future = service.submit(torch.ones(MiB // 4))
    assert pool.stats().used == MiB
    serve_here(service, lambda tensor: (tensor.is_cuda, tensor.sum().item()))
    assert future.result(PATIENCE) == (pool.kind == "device", MiB // 4)


def divide(number):
    return 1 / number if number else {}["nothing"]


def test_an_exception_keeps_its_type_and_its_traceback_and_is_not_retried(client, serve_here, ask):
    service = serve_here(client.service(), divide)
    with pytest.raises(KeyError, match="nothing") as caught:
        ask(service, 0)
    assert_reports(caught.value, "KeyError", "in divide", '{}["nothing"]')
    assert ask(service, 4) == 0.25 and not service.stats().redeliveries


def test_an_error_that_is_no_exception_does_not_end_the_server(client, serve_here):
    service = serve_here(client.service(), raise_it)
    for error in (asyncio.CancelledError, GeneratorExit):
        assert type(service.submit(error()).exception(PATIENCE)) is error


@pytest.mark.parametrize("trouble", OUTCOMES)
def test_a_reply_that_cannot_travel_fails_its_call_alone(client, serve_here, ask, trouble):
    service = serve_here(client.service(), make_trouble)
    with pytest.raises(Exception) as caught:
        ask(service, trouble)
    assert_reports(caught.value, *OUTCOMES[trouble])
    assert ask(service, "fine") == "fine"


def test_a_request_that_cannot_travel_fails_its_call_alone(client, serve_here, ask):
    service = serve_here(client.service(), same)
    with pytest.raises(TypeError, match="pickle"):
        ask(service, threading.Lock())
    with pytest.raises(ValueError, match="invalid literal") as caught:
        ask(service, Loads(int, "x"))
    assert_reports(caught.value, "ValueError", "request could not be loaded")
    assert ask(service, "fine") == "fine"


def call_with(service, number):
    assert service.call(number) == (number, [0, 1, 2, 3])


def test_a_batch_forms_across_callers(client, children, serve_here):
    service = client.service()
    serve_here(service, lambda batch: [(number, sorted(batch)) for number in batch], batch=4, linger=PATIENCE)
    for caller in [children.start(call_with, service, number) for number in range(4)]:
        finish(caller)


@pytest.mark.parametrize("size", [5000, 2 * MiB + 512])
def test_only_the_guilty_request_of_a_batch_fails_and_the_others_run_as_they_were_sent(client, serve_here, size):
    service, sizes = client.service(max_deliveries=1), []

    def invert(batch):
        sizes.append(len(batch))
        for array in batch:
            array -= 1
        return [divide(int(array[0])) for array in batch]

    requests = [np.full(size, number, np.uint8) for number in (2, 1, 3)]
    futures = [service.submit(request) for request in [*requests, Loads(int, "x")]]
    serve_here(service, invert, batch=8)
    concurrent.futures.wait(futures, PATIENCE)
    outcomes = [type(future.exception()) if future.exception() else future.result() for future in futures]
    assert outcomes == [1, KeyError, 0.5, ValueError] and sizes == [3, 1, 1, 1]


@pytest.mark.parametrize(
    ("results", "words"),
    [
        ([], r"0 result\(s\) for a batch of 1"),
        (None, "not NoneType"),
        ("a", "not str"),
        ({1: 2}, "not dict"),
        (iter([1]), "not list_iterator"),
    ],
)
def test_a_batchs_results_must_be_a_list_of_its_length(client, serve_here, results, words):
    service = serve_here(client.service(), lambda batch: results, batch=2)
    with pytest.raises((TypeError, ValueError), match=words):
        service.call(1, PATIENCE)


def test_what_a_server_keeps_of_a_mapped_batch_stays_its_own(client, host, serve_here):
    service, kept, size = client.service(), [], 18_000  # neighbours have pages in common

    def change_and_keep_some(batch):
        kept.extend(np.add(array, 1, out=array) for array in batch[::2])
        return [set(array) for array in batch]

    futures = [service.submit(np.full(size, number, np.uint8)) for number in range(250)]
    serve_here(service, change_and_keep_some, batch=250)
    assert [future.result(PATIENCE) for future in futures] == [{number | 1} for number in range(250)]
    wait_until(lambda: host.stats().buffers == 125)
    assert churn(host, size, 250) and [set(array) for array in kept] == [{number} for number in range(1, 250, 2)]
    kept.clear()


def test_an_array_serves_as_a_list_of_its_rows(client, serve_here):
    service = client.service()
    futures = [service.submit(np.full(2000, number)) for number in range(3)]
    serve_here(service, lambda batch: np.stack(batch) * 2, batch=3)
    assert [set(future.result(PATIENCE)) for future in futures] == [{0}, {2}, {4}]


def test_threads_and_tasks_each_get_their_own_replies_through_a_short_service(client, serve_here):
    service = client.service(maxsize=2)
    serve_here(service, operator.neg)
    serve_here(service, lambda batch: [-each for each in batch], batch=2)

    async def on_a_loop(numbers):
        return await asyncio.gather(*(service.acall(np.full(1000, number)) for number in numbers))

    numbers, wanted = range(100), [-number for number in range(100)]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        called, submitted = threads.map(service.call, numbers), threads.map(service.submit, numbers)
        assert [reply[-1] for reply in asyncio.run(on_a_loop(numbers))] == wanted
        assert list(called) == wanted == [future.result(PATIENCE) for future in submitted]


def test_a_callback_may_call_and_submit_although_the_service_is_full(client, serve_here):
    service, later = client.service(maxsize=1), []

    def follow_up(future):
        array = np.full(2000, service.call(future.result()))
        later.extend(service.submit(array) for _ in range(3))
        array[:] = 0

    service.submit(1).add_done_callback(follow_up)
    serve_here(service, lambda request: request + 1)
    wait_until(lambda: len(later) == 3)
    assert [future.result(PATIENCE)[0] for future in later] == [4, 4, 4]


def test_shutdown_refuses_new_calls_and_lets_the_others_finish(client, ask):
    service = client.service()
    future = service.submit(1)
    service.shutdown()
    with pytest.raises(ipcmem.ShutDown, match="service is shut down"):
        ask(service, 2)
    service.serve(operator.neg)
    assert future.result(PATIENCE) == -1


def test_delete_fails_the_unanswered_calls_and_frees_the_name(client):
    service = client.service("doomed", maxsize=2)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        futures = [service.submit(pattern(1, MiB)), threads.submit(service.call, 2), threads.submit(service.call, 3)]
        wait_until(lambda: service.stats().waiting_to_put)
        service.delete()
        assert all('"doomed" was deleted' in str(future.exception(PATIENCE)) for future in futures)
    service.serve(operator.neg)
    client.service("doomed", maxsize=3).delete()


def test_settings_and_arguments_are_checked(client):
    service = client.service("checked", maxsize=4)
    for error, words, mistake in [
        (ipcmem.SettingsConflict, "maxsize 4, not 5", lambda: client.service("checked", maxsize=5)),
        (ValueError, "max_deliveries must be from 1", lambda: client.service(max_deliveries=0)),
        (TypeError, "service", lambda: client.service(3)),
        (TypeError, "callable", lambda: service.serve("function")),
        (ValueError, "batch must be from 1 to 4,096", lambda: service.serve(same, batch=0)),
        (ValueError, "pass batch= too", lambda: service.serve(same, linger=1)),
        (TypeError, "linger", lambda: service.serve(same, batch=2, linger="1s")),
        (ValueError, "timeout", lambda: service.call(1, -1)),
    ]:
        with pytest.raises(error, match=words):
            mistake()
    assert not service.stats().puts
    service.delete()


def test_an_operator_sees_it_and_removes_it(address, serve):
    serve(address, "--metrics", f":{(port := free_port())}")
    client, at = ipcmem.connect(address), ("--address", address)
    future = client.service("[bold]model", maxsize=4).submit(1)
    rows = [line.split() for line in cli("ls", *at).stdout.splitlines()]
    assert [row[:3] for row in rows if row[1:2] in (["service"], ["queue"])] == [["[bold]model", "service", "1/4"]]
    assert json.loads(cli("ls", "--json", *at).stdout)["services"][0]["puts"] == 1
    labels = frozenset({"type": "service", "name": "[bold]model", "id": ""}.items())
    assert scrape(port)["ipcmem_queue_items", labels] == 1
    assert cli("rm", "[bold]model", *at).stdout == 'deleted the service "[bold]model"\n'
    assert isinstance(future.exception(PATIENCE), ipcmem.ShutDown)
