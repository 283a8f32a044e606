"""Which failures count against an item, and what becomes of one that has failed too often."""

import asyncio
import json
import os
import pickle
import queue
import signal
import sys
import threading

import numpy as np
import pytest

import ipcmem
from ipcmem.client.memory.base_buffer import make_buffer
from tests.support import (
    PATIENCE,
    TAKERS,
    Loads,
    MiB,
    cli,
    dumps,
    fail,
    failing,
    free_port,
    pattern,
    restart,
    scrape,
    wait_until,
)


def test_any_number_of_failed_items_are_kept_in_order_until_their_queue_is_drained(client):
    jobs = failing(client, *range(30), maxsize=1)
    letters = pickle.loads(dumps(jobs.dead_letter))
    assert isinstance(letters, ipcmem.Queue) and letters.qsize() == jobs.dropped == 30
    jobs.put("the last")
    jobs.shutdown()
    assert [letters.get() for _ in range(30)] == list(range(30))
    with pytest.raises(queue.Empty):
        letters.get_nowait()
    fail(jobs)
    assert list(letters) == ["the last"]


def test_waits_for_dead_letters_end_with_their_queue(client):
    async def read(jobs):
        asyncio.get_running_loop().call_later(0.05, jobs.shutdown)
        return [item async for item in jobs.dead_letter]

    assert asyncio.run(asyncio.wait_for(read(failing(client, 1)), PATIENCE)) == [1]
    letters = (jobs := client.queue()).dead_letter
    threading.Timer(0.05, jobs.shutdown).start()
    assert ipcmem.wait([letters], PATIENCE) == [letters]


@pytest.mark.parametrize("how", TAKERS)
def test_an_item_that_cannot_be_loaded_waits_behind_the_other_dead_letters_until_it_can(client, tmp_path, how):
    jobs, path = failing(client), tmp_path / "later"
    jobs.put(Loads(os.path.getsize, path))
    with pytest.raises(FileNotFoundError):
        TAKERS[how](jobs)
    for number in range(10):
        jobs.put(number)
        fail(jobs)
    with pytest.raises(FileNotFoundError):
        jobs.dead_letter.get_nowait()
    path.write_text("12345678901")
    assert [jobs.dead_letter.get(timeout=PATIENCE) for _ in range(11)] == [*range(10), 11]


def test_dead_letters_that_were_shut_down_still_keep_later_failures(client):
    jobs = client.queue(max_deliveries=1)
    jobs.dead_letter.shutdown()
    assert not list(jobs.dead_letter)
    jobs.put("late")
    fail(jobs)
    assert list(jobs.dead_letter) == ["late"]


def test_a_chosen_dead_letter_queue_is_found_again(client):
    for failed in (client.queue(maxsize=3), client.queue("failed", maxsize=3)):
        found = failing(client, "item", dead_letter=failed).dead_letter
        assert (found.name, found.maxsize, found.get(), found.dead_letter.qsize()) == (failed.name, 3, "item", 0)
    failed.delete()


def test_a_named_queue_with_or_without_dead_letters_refuses_the_other(client):
    jobs = client.queue("jobs")
    with pytest.raises(ipcmem.SettingsConflict, match="dead_letter"):
        client.queue("jobs", dead_letter=False)
    with pytest.raises(TypeError, match="or False"):
        client.queue("jobs", dead_letter=True)
    jobs.delete()
    assert client.queue("jobs", dead_letter=False).dead_letter is client.queue("jobs").dead_letter is None
    client.queue("jobs").delete()


def test_dead_letters_end_with_their_queue_or_when_they_are_discarded(client, host):
    jobs = failing(client, *[pattern(1, MiB)] * 12, name="jobs")
    jobs.dead_letter.delete()
    assert jobs.dead_letter.empty() and not host.stats().used
    jobs.put(pattern(1, MiB))
    fail(jobs)
    letters = jobs.dead_letter
    jobs.delete()
    with pytest.raises(ipcmem.ShutDown, match=r'dead-letter queue of queue "jobs" was deleted.*1 item'):
        list(letters)
    assert not host.stats().used
    failing(client, *[pattern(1, MiB)] * 12)
    wait_until(lambda: not host.stats().used)


def test_an_unused_queue_is_freed_with_its_dead_letters_by_its_last_holder(client):
    client.queue()
    names = [(jobs := client.queue())._channel.reference.name, jobs.dead_letter._channel.reference.name]
    del jobs
    assert not any(client._session.is_live(*name) for name in names)


def test_ls_and_the_metrics_show_dead_letters_and_a_restart_keeps_them(serve, address):
    pytest.importorskip("prometheus_client")
    daemon = serve(address, "--metrics", f"127.0.0.1:{(port := free_port())}", server_may_die=True)
    jobs = failing(ipcmem.connect(address), *[pattern(1, MiB)] * 10, name="jobs")
    restart(daemon)
    (row,) = json.loads(cli("ls", "--json", "--address", address).stdout)["queues"]
    assert (row["name"], row["dead_letters"], row["dead_letter_bytes"] // MiB) == ("jobs", 10, 10)
    assert "jobs 10 10 MiB" in " ".join(cli("ls", "--address", address).stdout.partition("dead letters")[2].split())
    labels = frozenset({"type": "queue", "name": "jobs", "id": ""}.items())
    assert scrape(port)["ipcmem_queue_dead_letters", labels] == 10
    assert np.array_equal(jobs.dead_letter.get(), pattern(1, MiB))
    assert "discarded 9 " in cli("rm", "jobs", "--dead-letters", "--address", address).stdout


@pytest.mark.parametrize("chosen", [False, True])
def test_a_put_that_needs_the_memory_of_dead_letters_raises_at_once_and_names_them(client, make_pool, torch, chosen):
    pool, item = make_pool(16 * MiB), torch.zeros(4 * MiB, dtype=torch.uint8)
    jobs = failing(client, *[item] * 3, name="jobs", pool=pool, dead_letter=client.queue() if chosen else None)
    sends = [
        lambda: jobs.put(torch.cat([item, item])),
        lambda: jobs.put([item, item.clone()]),
        lambda: asyncio.run(jobs.aput([item, item.clone()])),
    ]
    for send in sends:
        with pytest.raises(ipcmem.PoolExhausted, match=r'12 MiB .* 3 dead letter\(s\) of queue "jobs"'):
            send()
    jobs.put(item)
    with pytest.raises(ipcmem.PoolExhausted, match="pass timeout="):  # that one may yet be read
        jobs.put(item, timeout=0.2)
    jobs.dead_letter.get()
    jobs.put(item, timeout=PATIENCE)
    jobs.delete()


def test_a_put_that_waits_raises_once_only_dead_letters_are_left(client):
    jobs = client.queue(max_deliveries=1, pool=client.register_pool("small", kind="host", capacity=MiB))
    jobs.put(pattern(1, MiB))
    threading.Thread(target=lambda: wait_until(lambda: jobs.stats().waiting_to_put) and fail(jobs)).start()
    with pytest.raises(ipcmem.PoolExhausted, match="dead letter"):
        jobs.put(pattern(2, MiB))


def test_a_stored_value_beside_dead_letters_is_no_reason_to_wait(client):
    client.store.put("small", np.zeros(10), pool=(pool := client.register_pool("small", kind="host", capacity=4 * MiB)))
    with pytest.raises(ipcmem.PoolExhausted, match="3 dead letter"):
        failing(client, *[pattern(1, MiB)] * 3, pool=pool).put(pattern(2, MiB))
    client.store.clear()


def test_a_put_waits_for_a_chosen_dead_letter_queue_that_has_a_reader(client):
    failed, pool = client.queue(), client.register_pool("small", kind="host", capacity=MiB)
    jobs = failing(client, "first", pattern(1, MiB), pool=pool, dead_letter=failed)
    assert failed.get() == "first"
    threading.Thread(target=lambda: wait_until(lambda: jobs.stats().waiting_to_put) and failed.get() is None).start()
    jobs.put(pattern(2, MiB))


class Interruption(BaseException):
    pass


def interrupt():
    raise Interruption


@pytest.mark.parametrize("how", ["get", "claim"])
@pytest.mark.parametrize(("call", "error"), [((sys.exit, 2), SystemExit), ((interrupt,), Interruption)])
def test_an_item_that_ends_its_readers_reaches_the_dead_letters(client, how, call, error):
    jobs = client.queue(max_deliveries=2)
    jobs.put(Loads(*call))
    jobs.put("next")
    for _ in range(2):
        with pytest.raises(error):
            TAKERS[how](jobs)
    assert TAKERS[how](jobs) == "next" and jobs.dead_letter.qsize() == 1


def test_an_exit_that_a_signal_asks_for_does_not_count_against_the_item(client):
    jobs, previous = client.queue(max_deliveries=1), signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
    jobs.put(Loads(signal.raise_signal, signal.SIGUSR1))
    try:
        with pytest.raises(SystemExit):
            jobs.get_nowait()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert jobs.qsize() == 1 and not jobs.dropped


def test_an_item_does_not_inherit_the_failures_of_one_whose_number_it_has(client):
    jobs = client.queue(maxsize=1, max_deliveries=2)
    jobs.put("old")
    fail(jobs)
    assert jobs.get_nowait() == "old"
    sequence = make_buffer(jobs._channel.reference, (), "uint64", 64).numpy()
    assert sequence == 1
    sequence[...] = 1 << 28  # as after so many puts
    jobs.put("new")
    fail(jobs)
    with (claim := jobs.claim(0)) as item:
        assert (item, claim.attempt) == ("new", 2)
