"""What the standard library's executor cannot do."""

import concurrent.futures
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

import ipcmem
from tests.executors.test_meaning import get_state, pass_through, set_state
from tests.support import PATIENCE, Loads, MiB, finish, is_running, kill, linger, receive, run, wait_until
from tests.support.awkward import OUTCOMES, assert_reports, die, make_trouble, raise_it, same


@pytest.mark.parametrize(
    ("method", "task"), [("fork", (die,)), ("forkserver", (os._exit, 0)), ("fork", (id, Loads(die)))]
)
def test_a_workers_death_fails_only_its_task_and_another_takes_its_place(ours, gate, method, task):
    executor = ours(2, method, initializer=set_state, initargs=("set",))
    bystander, victim = executor.submit(pass_through, gate, "alive"), executor.submit(*task)
    later = [executor.submit(get_state) for _ in range(300)]
    with pytest.raises(BrokenProcessPool, match="terminated abruptly"):
        victim.result(PATIENCE)
    assert {future.result(PATIENCE) for future in later} == {"set"}
    gate.touch()
    assert bystander.result(PATIENCE) == "alive"


def spoil_and_die(array, tries, deaths):
    tries.numpy()[0] += 1
    found = int(array.sum())
    array[:] = 0
    return die() if tries.numpy()[0] <= deaths else found


@pytest.mark.parametrize("deaths", [2, 3])
def test_retries_get_the_task_as_it_was_and_go_on_after_a_shutdown(ours, host, deaths):
    executor, tries = ours(1, retries=2), host.zeros(1)
    future = executor.submit(spoil_and_die, np.ones(5 * MiB, np.uint8), tries, deaths)
    executor.shutdown()
    assert tries.numpy()[0] == 3
    assert future.result(0) == 5 * MiB if deaths == 2 else "each of 3 tries" in str(future.exception(0))


def fork_and_die():
    if os.fork() == 0:
        signal.alarm(PATIENCE)
        signal.pause()
    die()


def test_a_worker_is_replaced_although_its_child_lives_on(ours):
    executor = ours(1, initializer=os.setpgid, initargs=(0, 0))
    group = executor.submit(os.getpid).result(PATIENCE)
    try:
        assert isinstance(executor.submit(fork_and_die).exception(PATIENCE), BrokenProcessPool)
        assert executor.submit(abs, -1).result(PATIENCE / 2) == 1
    finally:
        os.killpg(group, signal.SIGKILL)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_an_idle_worker_that_ends_costs_nothing(ours, ending):
    executor = ours(1)
    os.kill(pid := executor.submit(os.getpid).result(PATIENCE), ending)
    wait_until(lambda: pid not in executor._processes)
    assert executor.submit(os.getpid).result(PATIENCE) != pid


def die_the_first_time(marker):
    if not marker.exists():
        marker.touch()
        die()


def test_a_worker_may_be_killed_as_it_starts_but_not_for_ever(ours, tmp_path):
    assert ours(1, initializer=die_the_first_time, initargs=(tmp_path / "died",)).submit(int).result(PATIENCE) == 0
    assert "could not start" in str(ours(1, initializer=die).submit(int).exception(PATIENCE))
    failed = ours(1, initializer=raise_it, initargs=(KeyError("words"),)).submit(int)
    assert_reports(failed.exception(PATIENCE), "BrokenProcessPool", "the initializer of pid", "KeyError: 'words'")


lock = threading.Lock()


def look_around():
    return lock.locked(), get_state(), signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_replacement_starts_from_the_program_as_the_first_workers_did(ours, monkeypatch):
    executor = ours(1)
    first = executor.submit(look_around).result(PATIENCE)
    monkeypatch.setattr("tests.executors.test_meaning.state", "later")
    with lock, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as reader:
        for _ in range(2):
            assert isinstance(executor.submit(die).exception(PATIENCE), BrokenProcessPool)
            assert executor.submit(look_around).result(PATIENCE) == first
        reader.stdin.close()
        assert reader.wait(PATIENCE) == 0
    (process,) = executor._processes.values()
    process.terminate()
    process.join(PATIENCE)
    assert process.exitcode == -signal.SIGTERM


def test_workers_are_replaced_after_their_template_is_killed_too(ours):
    executor = ours(1)
    executor.submit(die).exception(PATIENCE)
    os.kill(template := executor.submit(os.getppid).result(PATIENCE), signal.SIGKILL)
    wait_until(lambda: not is_running(template))
    executor.submit(die).exception(PATIENCE)
    assert executor.submit(os.getppid).result(PATIENCE) == os.getpid()


@pytest.mark.parametrize("take", ["get", "get_nowait"])
def test_the_others_go_on_if_a_replacements_initializer_hangs_or_fails(ours, client, gate, take):
    tokens = client.queue()
    for token in range(2):
        tokens.put(token)
    executor = ours(2, initializer=getattr(tokens, take))
    bystander = executor.submit(pass_through, gate, "alive")
    executor.submit(die).exception(PATIENCE)
    wait_until(lambda: tokens.stats().waiting_to_get if take == "get" else executor._team._size == 1)
    gate.touch()
    assert bystander.result(PATIENCE) == "alive" and executor.submit(abs, -1).result(PATIENCE) == 1
    executor.shutdown()


SPAWNS_AT_EXIT = """
import ipcmem

def say(number):
    print(number, flush=True)

if __name__ == "__main__":
    executor = ipcmem.ProcessPoolExecutor(1, max_tasks_per_child=1)
    executor.submit(say, 1), executor.submit(say, 2)
"""


def test_a_worker_that_is_spawned_after_the_script_has_ended_finds_its_functions(default_daemon, tmp_path):
    (tmp_path / "script.py").write_text(SPAWNS_AT_EXIT)
    assert run(sys.executable, tmp_path / "script.py").stdout == "1\n2\n"


def test_what_cannot_be_loaded_fails_its_task_alone(ours):
    executor = ours(1)
    pid = executor.submit(os.getpid).result(PATIENCE)
    for trouble, outcome in OUTCOMES.items():
        assert_reports(executor.submit(make_trouble, trouble).exception(PATIENCE), *outcome)
    for task in (id, Loads(int, "x")), (Loads(int, "x"),):
        assert_reports(executor.submit(*task).exception(PATIENCE), "ValueError", "request could not be loaded")
    assert executor.submit(os.getpid).result(PATIENCE) == pid


def fill_with_seven(shared):
    (shared.numpy() if isinstance(shared, ipcmem.Buffer) else shared)[:] = 7


def test_only_what_the_program_asked_to_share_goes_by_reference(ours, host, torch):
    buffer, shared, plain = host.zeros(4), ipcmem.torch.share_memory_(torch.zeros(4)), torch.zeros(4)
    assert list(ours(1).map(fill_with_seven, [buffer, shared, plain])) == [None] * 3
    assert [each.tolist() for each in (buffer.numpy(), shared, plain)] == [[7] * 4, [7] * 4, [0] * 4]


def test_large_tasks_wait_uncopied(ours, host, gate):
    executor, array = ours(1), np.ones(16 * MiB, np.uint8)
    wait_until(executor.submit(pass_through, gate).running)
    futures = [executor.submit(len, array) for _ in range(20)]
    assert host.stats().used == array.nbytes
    gate.touch()
    assert [future.result(PATIENCE) for future in futures] == [array.nbytes] * 20


def test_a_large_result_is_not_copied_again(ours, host):
    result = ours(1).submit(np.ones, 5 * MiB, np.uint8).result(PATIENCE)
    assert host.stats().used == result.nbytes and result.all()


def test_a_task_may_wait_for_another_that_is_as_large(ours, gate):
    executor, array = ours(2), np.ones(20 * MiB, np.uint8)
    futures = executor.submit(pass_through, gate, array), executor.submit(touch, gate, array)
    assert not concurrent.futures.wait(futures, PATIENCE / 2).not_done


def touch(gate, _):
    gate.touch()


@pytest.mark.parametrize("end", ["terminate_workers", "kill_workers"])
def test_its_workers_can_be_ended(ours, end):
    executor = ours(1, retries=1)
    running, waiting = executor.submit(linger), executor.submit(int)
    wait_until(running.running)
    getattr(executor, end)()
    executor.shutdown()
    assert isinstance(running.exception(0), BrokenProcessPool) and waiting.cancelled()


def own_an_executor(pipe, address, lingers):
    os.environ["IPCMEM_ADDRESS"] = address
    executor = ipcmem.ProcessPoolExecutor(2, multiprocessing.get_context("fork"))
    executor.submit(same, np.ones(5 * MiB)).result()
    pipe.send(list(executor._processes))
    own_an_executor.kept = executor
    if lingers:
        linger()


@pytest.mark.parametrize("is_killed", [True, False])
def test_the_workers_end_with_their_parent(client, children, is_killed):
    parent, pipe = children.talk(own_an_executor, client.address, is_killed)
    pids = receive(pipe)
    kill(parent) if is_killed else finish(parent)
    wait_until(lambda: not any(map(is_running, pids)))


def test_a_worker_cannot_submit_to_the_executor_that_it_has_inherited(ours, monkeypatch):
    monkeypatch.setitem(globals(), "inherited", executor := ours(1))
    with pytest.raises(RuntimeError, match="forked from"):
        executor.submit(submit_again).result(PATIENCE)
    assert executor.submit(abs, -1).result(PATIENCE) == 1


def submit_again():
    with globals()["inherited"] as executor:
        executor.submit(int)


@pytest.mark.unaudited("it kills the daemon")
def test_every_future_ends_with_the_daemon(own_daemon, monkeypatch, gate):
    monkeypatch.setenv("IPCMEM_ADDRESS", own_daemon.address)
    with ipcmem.ProcessPoolExecutor(1) as executor:
        futures = [executor.submit(pass_through, gate) for _ in range(300)]
        os.kill(own_daemon.pid, signal.SIGKILL)
        assert {type(future.exception(PATIENCE)) for future in futures} == {ipcmem.DaemonUnavailable}
        gate.touch()
        with pytest.raises(ipcmem.DaemonUnavailable):
            executor.submit(int)
