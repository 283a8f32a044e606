"""The server dies, the holder starts another, and workers notice nothing."""

import asyncio
import contextlib
import json
import os
import pickle
import queue
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

import ipcmem
from ipcmem import protocol
from ipcmem.cli import operate
from ipcmem.client.memory.base_pool import take_from
from ipcmem.daemon import launch
from tests.support import (
    OWN_FOLDER,
    PATIENCE,
    KiB,
    MiB,
    churn,
    cli,
    descriptors,
    dumps,
    fill,
    finish,
    gap,
    holds,
    in_a_child,
    is_running,
    journal_bytes,
    kill,
    kill_server,
    linger,
    open_files,
    pattern,
    python,
    receive,
    restart,
    server_of,
    serving,
    start_lending,
    status_of,
    succeeds,
    wait_until,
    write_counter,
)
from tests.support.audit import assert_nothing_leaked
from tests.support.raw_clients import launch_holder

LASTING = ["host", *(pytest.param(kind, marks=pytest.mark.gpu) for kind in ("pinned", "device"))]


def write_ticket(pipe, pool):
    pipe.send_bytes(dumps(pool.copy_from(pattern(3))))


def read_everything(address, identity, tickets):
    """In a process that has mapped nothing, so all that it reads comes through the new server."""
    client = ipcmem.connect(address)
    assert client.pool("frames").uuid == identity
    assert [holds(pickle.loads(ticket), seed) for seed, ticket in enumerate(tickets, 2)] == [True, True]
    assert holds(client.queue("jobs", maxsize=3).get_nowait(), 5) and client.queue("jobs").empty()
    assert holds(client.store["model"], 8)
    client.topic("news").publish(client.pool("frames").copy_from(pattern(9)))


def ageless(status):
    queues = [*status.queues, *status.topics[0].subscribers]
    return [replace(q, oldest_age=None, claims=[claim.pid for claim in q.claims]) for q in queues]


@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM", "restart"])
@pytest.mark.parametrize("kind", LASTING)
def test_the_next_server_has_everything(mortal, children, kind, how):
    client = ipcmem.connect(mortal.address)
    pool, jobs = client.register_pool("frames", kind=kind, capacity="64MiB"), client.queue("jobs", maxsize=3)
    held, tickets = pool.copy_from(pattern(1)), [dumps(pool.copy_from(pattern(2)))]
    sender, pipe = children.talk(write_ticket, pool)
    tickets.append(pipe.recv_bytes())
    finish(sender)
    jobs.put(pool.copy_from(pattern(4)))
    jobs.put(pool.copy_from(pattern(5)))
    subscription = client.topic("news").subscribe()
    client.topic("news").publish(pool.copy_from(pattern(6)))
    assert [client.store.put("model", pool.copy_from(pattern(seed))) for seed in (7, 8)] == [1, 2]
    assert [client.store.put("gone", n) for n in range(5)][-1] == 5 and client.store.pop("gone") == 4
    wait_until(lambda: status_of(mortal.address).clients == 1 and pool.stats().buffers == 7)

    with jobs.claim() as claimed:
        before = status_of(mortal.address)
        if how == "restart":
            cli("restart", "--address", mortal.address)
        else:
            kill_server(mortal, getattr(signal, how))
        after = status_of(mortal.address)
        assert (after.pid, after.restarts, after.clients) == (mortal.pid, 1, 1)
        assert after.server_pid != before.server_pid and after.uptime_seconds > before.uptime_seconds
        assert [(p.info, p.stats) for p in after.pools] == [(p.info, p.stats) for p in before.pools]
        assert after.values == before.values and ageless(after) == ageless(before)
        churn(pool)
        finish(children.start(read_everything, mortal.address, pool.uuid, tickets))
        assert holds(claimed, 4)
    assert holds(held, 1) and [holds(subscription.get_nowait(), seed) for seed in (6, 9)] == [True, True]
    assert (client.store.put("model", 0), client.store.put("gone", 0)) == (3, 6)
    subscription.close()
    client.store.clear()
    jobs.delete()
    client.topic("news").delete()
    del held, claimed, jobs, subscription
    assert_nothing_leaked(client)
    wait_until(lambda: pool.trim() >= 0 and not pool.stats().reserved)


def echo(inbox, outbox):
    for item in inbox:
        outbox.put(item)


def test_the_steady_state_goes_on_with_no_server(mortal, children):
    client = ipcmem.connect(mortal.address)
    pool, there, back = client.pool("host"), client.queue(), client.queue()
    children.start(echo, there, back)

    def hop(seed):
        there.put(pool.copy_from(pattern(seed)))
        assert holds(back.get(timeout=PATIENCE), seed)

    for seed in range(20):
        hop(seed)
    with gap(mortal):
        for seed in range(500):
            hop(seed)
    hop(1)


def test_sizes_that_vary_still_borrow_under_the_next_server(mortal):
    pool = ipcmem.connect(mortal.address).register_pool("varied", kind="host", capacity=256 * KiB)
    start_lending(pool, 32 * KiB)
    restart(mortal)
    assert take_from(pool, 8 * KiB)
    loan = pool.copy_from(pattern(1, 9 * KiB))
    filling = fill(lambda seed: pool.copy_from(pattern(seed + 10)))  # which takes the loan's tail
    kill_server(mortal)
    del filling[::2]
    refilled = fill(lambda seed: pool.copy_from(pattern(seed + 100)))
    assert holds(loan, 1) and all(holds(buffer, 11 + 2 * n) for n, buffer in enumerate(filling))
    assert all(holds(buffer, seed) for seed, buffer in enumerate(refilled, 100)) and len(refilled) >= len(filling)
    del loan, filling, refilled
    assert pool.empty(256 * KiB).nbytes


def test_calls_wait_for_the_next_server_and_take_effect_once(mortal):
    client = ipcmem.connect(mortal.address)
    client.store["counted"] = 0
    with ThreadPoolExecutor(16) as threads:
        with gap(mortal):
            puts = [threads.submit(client.store.put, "counted", n, timeout=None) for n in range(12)]
            others = [
                threads.submit(lambda: client.pool("host").zeros(MiB).nbytes),
                threads.submit(lambda: client.register_pool("new", kind="host").name),
                threads.submit(lambda: asyncio.run(client.queue("new").aput(1))),
            ]
            with pytest.raises(TimeoutError, match="did not answer"):
                client.store.wait("counted", timeout=0.05)
            assert not any(call.done() for call in [*puts, *others])
        assert sorted(put.result() for put in puts) == list(range(2, 14))
        assert [call.result() for call in others] == [MiB, "new", None]
    assert client.queue("new").qsize() == 1


def claim_and_wait(pipe, pool, jobs):
    with jobs.claim():
        pipe.send(len(held := [pool.zeros(MiB)]))
        linger()
    return held


def test_a_worker_that_dies_in_the_gap_is_reaped(mortal, children):
    client = ipcmem.connect(mortal.address)
    pool, jobs = client.pool("host"), client.queue(max_deliveries=2)
    jobs.put("job")
    worker, pipe = children.talk(claim_and_wait, pool, jobs, method="fork")
    receive(pipe)
    with gap(mortal):
        kill(worker)
        assert jobs.empty()
    assert jobs.get(timeout=PATIENCE) == "job"
    wait_until(lambda: pool.stats().used == 0)
    assert status_of(mortal.address).clients == 1


def test_a_worker_that_has_become_another_program_in_the_gap_is_reaped(mortal):
    pool, (wait, go) = ipcmem.connect(mortal.address).pool("host"), os.pipe()
    held = pool.zeros(MiB)
    child = in_a_child(lambda: os.read(wait, 1) and os.execvp("sleep", ["sleep", str(PATIENCE)]))
    try:
        del held
        wait_until(lambda: status_of(mortal.address).clients == 2)
        with gap(mortal):
            os.write(go, b"x")
            wait_until(lambda: Path(f"/proc/{child}/comm").read_text() == "sleep\n")
        wait_until(lambda: pool.stats().used == 0)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def connect_when_told(pipe, address):
    connect = ipcmem.connect
    pipe.send("ready")
    pipe.recv()
    pipe.send("connecting")
    pipe.send(holds(connect(address, timeout=PATIENCE).store["value"], 1))


def read_inherited(held, client):
    assert holds(held, 2) and holds(client.store["value"], 1)


def test_a_worker_that_connects_or_forks_in_the_gap_is_served(mortal, children, monkeypatch):
    monkeypatch.setattr("ipcmem.client.session.fork._ANSWER_SECONDS", PATIENCE)
    client = ipcmem.connect(mortal.address)
    client.store["value"], held = client.pool("host").copy_from(pattern(1)), client.pool("host").copy_from(pattern(2))
    _, pipe = children.talk(connect_when_told, mortal.address)
    receive(pipe)
    with gap(mortal):
        pipe.send("go")
        receive(pipe)
        threading.Timer(0.1, os.kill, (mortal.pid, signal.SIGCONT)).start()
        child = in_a_child(read_inherited, held, client)
    del held
    churn(client.pool("host"))
    assert receive(pipe) and succeeds(child)


def test_a_value_whose_fence_is_pending_still_falls_back_under_the_next_server(mortal, children):
    client = ipcmem.connect(mortal.address)
    client.store["value"] = "complete"
    writer, pipe = children.talk(store_with_a_pending_fence, client, method="fork")
    receive(pipe)
    kill_server(mortal)
    assert status_of(mortal.address).values[0].version == 2
    kill(writer)
    wait_until(lambda: status_of(mortal.address).values[0].version == 1)
    assert client.store["value"] == "complete"
    kill_server(mortal)
    assert client._session.link.call(protocol.GrantCounter()) != receive(pipe), "a failed counter was used again"


def store_with_a_pending_fence(pipe, client):
    session = client._session
    client.store["other"] = "incomplete"
    reference, named = session.look_up("store", "other")
    del client.store["other"]
    fence = write_counter(session, counter := session.link.call(protocol.GrantCounter()), 1, 0)
    session.link.call(protocol.Bind("store", "value", named.block, named.generation, fences=[fence]))
    pipe.send("stored")
    pipe.send(counter)
    linger()
    return reference


def test_a_dead_senders_ticket_still_expires(mortal, children):
    pool = ipcmem.connect(mortal.address).register_pool("brief", kind="host", capacity=4 * KiB, ticket_ttl=1)
    sender, pipe = children.talk(write_ticket, pool, method="fork")
    pipe.recv_bytes()
    finish(sender)
    kill_server(mortal)
    assert pool.empty(4 * KiB, timeout=PATIENCE)


def test_the_daemon_keeps_no_more_after_restarts_and_much_use_than_before(mortal):
    client = ipcmem.connect(mortal.address)

    def use():
        for number in range(1500):
            client.store[f"{number % 7:200}"] = number
        client.store.clear()
        pool = client.register_pool("passing", kind="host")
        pool.zeros(MiB)
        client.remove_pool(pool)

    use()
    before = descriptors(mortal.pid)
    for _ in range(2):
        kill_server(mortal)
        use()
    wait_until(lambda: descriptors(mortal.pid) <= before)
    assert 0 < journal_bytes(mortal) < 80 * KiB


@pytest.mark.unaudited("it ends its daemon")
def test_killing_the_holder_ends_the_daemon_as_a_whole(mortal):
    client, server = ipcmem.connect(mortal.address), server_of(mortal)
    held, waiting = client.pool("host").copy_from(pattern(1)), client.queue()
    found = json.loads(cli("status", "--json", "--address", mortal.address).stdout)
    assert (found["pid"], found["server_pid"], found["restarts"]) == (mortal.pid, server, 0)
    os.kill(mortal.pid, signal.SIGKILL)
    with pytest.raises(ipcmem.DaemonUnavailable):
        waiting.get(timeout=PATIENCE)
    wait_until(lambda: not is_running(server))
    assert holds(held, 1)


@pytest.mark.unaudited("it ends its daemon")
def test_stop_ends_both_even_in_the_gap(mortal, monkeypatch):
    monkeypatch.setattr(operate, "_ANSWER_SECONDS", PATIENCE)
    waiting = ipcmem.connect(mortal.address).queue()
    with gap(mortal):
        with pytest.raises(queue.Empty):
            waiting.get(timeout=0.01)
        threading.Timer(0.1, os.kill, (mortal.pid, signal.SIGCONT)).start()
        operate.stop(mortal.address)
    wait_until(lambda: not is_running(mortal.pid))
    assert not os.path.exists(os.path.dirname(mortal.address.removeprefix("ipc://")))


def test_the_users_own_daemon_has_a_holder_too(short_path):
    env, address = {"IPCMEM_TMPDIR": short_path}, f"{short_path}/{OWN_FOLDER}/ctl"
    python("import ipcmem; ipcmem.connect().store['kept'] = 5", env=env)
    before = status_of(address)
    try:
        os.kill(before.server_pid, signal.SIGKILL)
        wait_until(lambda: not is_running(before.server_pid))
        assert [value.name for value in status_of(address).values] == ["kept"]
        assert "starting another" in Path(address + ".log").read_text()
    finally:
        os.kill(before.pid, signal.SIGTERM)
    wait_until(lambda: not is_running(before.pid))


def test_the_holder_loads_none_of_the_heavy_libraries(mortal):
    maps = Path(f"/proc/{mortal.pid}/maps").read_text()
    assert "python" in maps and not [name for name in ("numpy", "zmq", "libcuda", "msgspec", "ledger") if name in maps]


@pytest.mark.gpu
def test_a_worker_that_is_killed_in_the_gap_with_a_kernel_in_flight_fails_its_fence(mortal, children):
    client = ipcmem.connect(mortal.address)
    pool, sent = client.pool("cuda:0"), client.queue()
    sender, pipe = children.talk(send_behind_a_kernel, pool, sent)
    receive(pipe)
    with gap(mortal):
        kill(sender)
    with pytest.raises(ipcmem.IncompleteBuffer):
        sent.get().copy_to_host()
    wait_until(lambda: pool.stats().used == 0)


def send_behind_a_kernel(pipe, pool, sent):
    from tests.gpu import kernels

    buffer = pool.zeros(MiB)
    kernels.fill_late(buffer, 1, 4.0)
    sent.put(buffer)
    pipe.send("sent")
    linger()


def test_a_first_server_that_dies_as_it_starts_has_a_successor(tmp_path, monkeypatch):
    fate = f"""
import os
from ipcmem.server.run import Server
if not os.path.exists(mark := {str(tmp_path / "died")!r}):
    Server._report_ready = lambda *_: os.mkdir(mark) or os.kill(os.getpid(), 9)
"""
    monkeypatch.setattr(launch, "_SERVER_MAIN", fate + launch._SERVER_MAIN)
    with ipcmem.Daemon() as daemon:
        assert ipcmem.connect(daemon.address).pools() == [] and (tmp_path / "died").exists()


def test_a_holder_that_cannot_start_a_server_at_once_tries_again(address):
    with serving(address, server_may_die=True) as daemon:
        ipcmem.connect(address).store["kept"] = 1
        limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
        server = ipcmem.connect(address)._session.link.call(protocol.GetStatus()).server_pid
        wait_until(lambda: sum("ipcmem-segment" in path for path in open_files(daemon.pid)))  # the last to be stored
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (4, limits[1]))
        os.kill(server, signal.SIGKILL)
        while "cannot be started" not in (line := daemon.stderr.readline()):
            assert line
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
        assert ipcmem.connect(address).store["kept"] == 1


def test_a_stop_that_was_acknowledged_outlasts_the_server(address):
    fate = "import os; from ipcmem.server.transport.control import Control\n"
    fate += "Control.close = lambda _: os.kill(os.getpid(), 9)"
    with launch_holder(fate, "--address", address) as holder:
        try:
            link = ipcmem.connect(address, timeout=PATIENCE)._session.link
            with contextlib.suppress(ipcmem.DaemonUnavailable):
                link.call(protocol.Stop())
            assert holder.wait(PATIENCE) == 0
        finally:
            holder.kill()


def fork_until_refused(address):
    held, (wait, go) = [ipcmem.connect(address).pool("host").copy_from(pattern(1))], os.pipe()
    view, children = held[0].numpy(), []
    for _ in range(6):
        if not (child := os.fork()):
            os.read(wait, 1)
            try:
                os._exit(0 if holds(held[0], 1) and (view == pattern(1)).all() else 2)
            except ipcmem.StaleBuffer:
                os._exit(1)
        children.append(child)
        ipcmem.connect(address).pools()
    del held, view
    churn(ipcmem.connect(address).pool("host"))
    os.write(go, bytes(6))
    assert {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children} == {0, 1}


@pytest.mark.parametrize("room", [30, 31])
def test_a_full_store_refuses_a_fork_whole_or_not_at_all(start, children, room):
    small = "from ipcmem.server.state.descriptor_store import DescriptorStore as Store\n"
    small += f"Store._room = property(lambda _: {room}, lambda *_: None)"
    finish(children.start(fork_until_refused, start(small).address))
