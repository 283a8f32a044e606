"""Each of these also runs on the standard library's executor."""

import asyncio
import concurrent.futures
import gc
import logging
import multiprocessing
import os
import pickle
import sys
import threading
import weakref
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

from tests.support import PATIENCE, MiB, in_a_child, is_running, run, succeeds, wait_until
from tests.support.awkward import ExitsWhenPickled, assert_reports, raise_it, same

state = "unset"


def pass_through(gate, result=None):
    wait_until(gate.exists)
    return result


def arguments_of(*args, **kwargs):
    return args, kwargs


def set_state(value):
    global state
    state = value


def get_state():
    return state


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_each_start_method_runs_the_initializer_and_tasks(both, method):
    executor = both(1, method, initializer=set_state, initargs=("set",))
    assert executor.submit(get_state).result(PATIENCE) == "set" and state == "unset"
    assert executor.submit(arguments_of, 1, fn=2, self=3).result(PATIENCE) == ((1,), {"fn": 2, "self": 3})
    assert isinstance(executor, concurrent.futures.ProcessPoolExecutor)


def test_forked_workers_see_the_program_as_it_was_at_the_first_submit(both, monkeypatch):
    executor = both(3)
    monkeypatch.setitem(globals(), "state", "before")
    executor.submit(int)
    set_state("after")
    assert len(executor._processes) == 3 and {executor.submit(get_state).result() for _ in range(9)} == {"before"}


def test_other_workers_start_only_when_all_are_busy(both, gate):
    executor = both(3, "forkserver")
    executor.submit(pass_through, gate)
    assert len(executor._processes) == 1
    for _ in range(5):
        executor.submit(pass_through, gate)
    assert len(executor._processes) == executor._max_workers == 3
    gate.touch()


@pytest.mark.parametrize("chunksize", [1, 7, 1000])
def test_map_keeps_the_order_and_stops_at_the_shortest(both, chunksize):
    wanted = list(map(pow, range(600), [2, 3] * 400))
    assert list(both().map(pow, range(600), [2, 3] * 400, chunksize=chunksize)) == wanted


def test_map_raises_in_the_failed_tasks_place_and_at_its_timeout(both, gate):
    executor = both()
    results = executor.map(divmod, [4, 4], [2, 0])
    assert next(results) == (2, 0)
    with pytest.raises(ZeroDivisionError):
        next(results)
    with pytest.raises(TimeoutError):
        list(executor.map(pass_through, [gate], timeout=0.05))
    with pytest.raises(ValueError, match="chunksize"):
        executor.map(abs, [1], chunksize=0)
    gate.touch()


@pytest.mark.parametrize("error", [KeyError("words"), SystemExit("words"), KeyboardInterrupt("words")], ids=repr)
def test_whatever_a_task_raises_is_its_outcome_with_the_remote_traceback(both, error):
    executor = both(1)
    pid, found = executor.submit(os.getpid).result(), executor.submit(raise_it, error).exception(PATIENCE)
    assert found.args == error.args and "in raise_it" in found.__cause__.tb
    assert type(found) is type(error) and executor.submit(os.getpid).result() == pid


def test_what_cannot_be_pickled_fails_its_future(both):
    executor = both()
    futures = [executor.submit(*task) for task in [(lambda: 1,), (id, threading.Lock()), (threading.Lock,)]]
    errors = [future.exception(PATIENCE) for future in futures]
    assert all(isinstance(error, AttributeError | TypeError | pickle.PicklingError) for error in errors)
    assert isinstance(executor.submit(ExitsWhenPickled).exception(PATIENCE), SystemExit)


def test_one_worker_runs_tasks_and_their_callbacks_in_order_on_another_thread(both, gate):
    executor, seen = both(1), []
    futures = [executor.submit(pass_through, gate, number) for number in range(600)]
    for future in futures[:-1]:
        future.add_done_callback(lambda done: seen.append((done.result(), threading.current_thread())))
    gate.touch()
    assert futures[-1].result(PATIENCE) == 599 and [number for number, _ in seen] == list(range(599))
    assert threading.current_thread() not in dict(seen).values()


def test_a_callback_submits_and_one_that_raises_stops_nothing(both, gate, monkeypatch):
    monkeypatch.setattr(logging.getLogger("concurrent.futures"), "disabled", True)  # pytest would keep the frames
    executor, later = both(1), []
    future = executor.submit(pass_through, gate, 2)
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda done: later.append(executor.submit(pow, done.result(), 3)))
    gate.touch()
    assert wait_until(lambda: later)[0].result(PATIENCE) == 8


def test_only_a_task_that_waits_can_be_cancelled(both, gate, tmp_path):
    executor = both(1)
    running = executor.submit(pass_through, gate, "ran")
    futures = [executor.submit((tmp_path / str(number)).touch) for number in range(300)]
    wait_until(running.running)
    assert not running.cancel() and futures[5].cancel() and futures[-1].cancel()
    gate.touch()
    assert not concurrent.futures.wait(futures, PATIENCE).not_done and running.result() == "ran"
    assert [number for number in range(300) if not (tmp_path / str(number)).exists()] == [5, 299]
    with pytest.raises(concurrent.futures.CancelledError):
        futures[5].result()


def test_wait_and_as_completed_see_futures_as_they_end(both, gate):
    executor = both()
    slow, quick = executor.submit(pass_through, gate), executor.submit(divmod, 1, 0)
    for when in (concurrent.futures.FIRST_COMPLETED, concurrent.futures.FIRST_EXCEPTION):
        assert concurrent.futures.wait([slow, quick], PATIENCE, when) == ({quick}, {slow})
    finishing = concurrent.futures.as_completed([slow, quick], PATIENCE)
    assert next(finishing) is quick and "pending" not in repr(quick)
    gate.touch()
    assert list(finishing) == [slow]


def test_an_event_loop_runs_tasks_in_it(both):
    async def main(executor):
        return await asyncio.gather(*(asyncio.get_running_loop().run_in_executor(executor, abs, -n) for n in range(9)))

    assert asyncio.run(main(both())) == list(range(9))


@pytest.mark.parametrize("wait", [True, False])
def test_shutdown_runs_what_is_pending_and_ends_the_workers(both, wait):
    executor = both()
    futures, pids = [executor.submit(abs, -number) for number in range(600)], list(executor._processes)
    executor.shutdown(wait)
    with pytest.raises(RuntimeError, match="cannot schedule new futures after shutdown"):
        executor.submit(int)
    assert [future.result(0 if wait else PATIENCE) for future in futures] == list(range(600))
    wait_until(lambda: not any(map(is_running, pids)), 0 if wait else PATIENCE)


def test_shutdown_can_cancel_what_has_not_begun(both, gate):
    executor = both(1)
    futures = [executor.submit(pass_through, gate, "ran") for _ in range(300)]
    wait_until(futures[0].running)
    futures[-1].add_done_callback(lambda _: threading.Timer(0.2, gate.touch).start())
    executor.shutdown(cancel_futures=True)
    assert futures[0].result(0) == "ran" and all(future.cancelled() for future in futures[3:])


def test_an_executor_that_is_dropped_finishes_its_work_and_ends(both):
    executor = type(both())(2)
    results, pids = executor.map(abs, range(-300, 0)), list(executor._processes)
    del executor
    gc.collect()
    assert sum(results) == 45150
    wait_until(lambda: not any(map(is_running, pids)))


class Plain:
    pass


def test_it_keeps_no_argument_and_no_result(both):
    executor, argument = both(), Plain()
    alive = [weakref.ref(argument), weakref.ref(executor.submit(same, argument).result())]
    alive += [weakref.ref(result) for result in executor.map(same, [Plain(), Plain()])]
    del argument
    wait_until(lambda: not any(each() for each in alive))


def test_a_worker_is_replaced_after_its_most_tasks(ours):
    """Some releases of the original hang here."""
    executor = ours(1, "forkserver", max_tasks_per_child=2)
    pids = [future.result(PATIENCE) for future in [executor.submit(os.getpid) for _ in range(3)]]
    assert pids[0] == pids[1] != pids[2]
    assert type(executor)(max_tasks_per_child=1)._mp_context.get_start_method() == "spawn"


def test_a_failing_initializer_breaks_it(both):
    executor = both(initializer=raise_it, initargs=(KeyError("words"),))
    with pytest.raises(BrokenProcessPool):
        executor.submit(int).result(PATIENCE)
    with pytest.raises(BrokenProcessPool):
        executor.submit(int)


def test_mistakes_are_refused(both):
    for error, options in [
        (ValueError, {"max_workers": 0}),
        (TypeError, {"initializer": "no"}),
        (TypeError, {"max_tasks_per_child": 1.5, "method": "spawn"}),
        (ValueError, {"max_tasks_per_child": 0, "method": "spawn"}),
        (ValueError, {"max_tasks_per_child": 1}),
    ]:
        with pytest.raises(error, match=next(iter(options))):
            both(**options)


def test_what_multiprocessing_can_pickle_travels(both):
    ours, theirs = multiprocessing.Pipe()
    both(1).submit(type(theirs).send, theirs, "hello").result(PATIENCE)
    assert ours.recv() == "hello"


class Guarded:
    lock = threading.Lock()

    def __reduce__(self):
        with self.lock:
            return int, ()


def test_a_task_may_be_submitted_under_a_lock_that_its_pickling_needs(both):
    executor = both(1)
    executor.submit(int)
    with Guarded.lock:
        future = executor.submit(same, [Guarded()])
    assert future.result(PATIENCE) == [0]


def spoil_each(arrays):
    """In turn, so that a write which shows in another changes its report."""
    reports = []
    for array in arrays:
        reports.append((array.tolist() if array.size < 999 else array.sum(), array.strides))
        array[...] = 0
    return reports


@pytest.mark.parametrize("size", [6, 600])
def test_each_array_is_the_tasks_own_in_the_originals_layout(both, host, size):
    table, viewed = np.arange(size * size).reshape(size, size), host.copy_from(np.arange(size * size)).numpy()
    frozen = np.frombuffer(table.tobytes(), table.dtype)
    arrays = [
        table,
        table[1:],
        table.T,
        table[::-1],
        table[:, ::2],
        np.broadcast_to(table[1], table.shape),
        viewed,
        frozen,
    ]
    wanted = spoil_each([array.copy("F" if array.flags.f_contiguous else "C") for array in arrays])
    assert both(1).submit(spoil_each, arrays).result(PATIENCE) == wanted and table[1, 1] == viewed[size + 1] == size + 1


def fork_and_spoil(array):
    assert succeeds(in_a_child(array.fill, 0))
    return array


@pytest.mark.parametrize("size", [MiB, 5 * MiB])
def test_a_fork_does_not_share_an_argument_or_a_result(both, size):
    result = both(1).submit(fork_and_spoil, np.ones(size, np.uint8)).result(PATIENCE)
    assert fork_and_spoil(result).all()


def test_a_tensor_in_torchs_shared_memory_stays_shared(both, torch):
    tensor = torch.zeros(4).share_memory_()
    both(1).submit(torch.Tensor.fill_, tensor[1:], 7).result(PATIENCE)
    assert tensor.tolist() == [0, 7, 7, 7]


PENDING_AT_EXIT = """
import atexit, multiprocessing, os, time
from {} import ProcessPoolExecutor

def say(number):
    time.sleep(0.1 * (number == 0))
    if number == 299:
        print("last", flush=True)

def late():
    try:
        executor.submit(int)
    except RuntimeError as error:
        print(error)

executor = ProcessPoolExecutor(2, multiprocessing.get_context("fork"))
for number in range(300):
    executor.submit(say, number)
atexit.register(late)
"""


def test_a_program_that_exits_first_finishes_its_work(both):
    done = run(sys.executable, "-c", PENDING_AT_EXIT.format(type(both()).__module__))
    assert done.stdout.startswith("last\ncannot schedule new futures after") and not done.stderr


def test_the_remote_traceback_is_printed(both):
    assert_reports(both(1).submit(raise_it, OSError("words")).exception(PATIENCE), "OSError", "raise error")
