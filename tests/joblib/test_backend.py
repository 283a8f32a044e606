"""The backend has loky's meaning. Most of these share one team, since its workers take a while to start."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

import ipcmem
from tests.support import PATIENCE, MiB, audit, is_running, python, wait_until

joblib = pytest.importorskip("joblib")
Parallel, delayed = joblib.Parallel, joblib.delayed


@pytest.fixture(scope="module")
def backends_client():
    from ipcmem.joblib import _teams

    with ipcmem.Daemon() as daemon:
        (client := ipcmem.connect(daemon.address)).register_pool("host", capacity=64 * MiB)
        yield client
        list(map(_teams._dismiss, list(_teams._idle)))
        audit.assert_nothing_leaked(client)


@pytest.fixture(autouse=True)
def host(backends_client, monkeypatch):
    monkeypatch.setenv("IPCMEM_ADDRESS", backends_client.address)
    with joblib.parallel_config(backend="ipcmem", n_jobs=2):
        yield (host := backends_client.pool("host"))
    wait_until(lambda: not host.stats().used)


def each(function, items, **options):
    return Parallel(**options)(delayed(function)(item) for item in items)


def test_lambdas_closures_and_local_classes_travel_both_ways():
    class Local:
        def __init__(self, array):
            self.array = array

    offset = np.arange(5000)
    results = each(lambda number: (Local(offset + number), lambda: number), range(50))
    assert [(type(local), local.array[1], call()) for local, call in results] == [(Local, n + 1, n) for n in range(50)]


@pytest.mark.parametrize("return_as", ["generator", "generator_unordered"])
def test_results_come_as_a_generator(return_as):
    results = list(each(abs, range(-2000, 0), return_as=return_as))
    assert (results if return_as == "generator" else sorted(results, reverse=True)) == list(range(2000, 0, -1))


def test_one_calls_generator_feeds_another():
    assert each(abs, list(each(lambda n: -n, range(9), return_as="generator"))) == list(range(9))
    outer = each(abs, range(-500, 0), return_as="generator")
    assert each(abs, [-1, -2]) == [1, 2] and sum(outer) == 125250


def test_workers_are_kept_between_calls_and_nested_calls_use_threads():
    def nested(_):
        return os.getpid(), set(Parallel(2)(delayed(os.getpid)() for _ in range(4)))

    results = [result for _ in range(3) for result in each(nested, range(4))]
    assert (
        all(inner == {pid} for pid, inner in results) and os.getpid() not in dict(results) and len(dict(results)) <= 2
    )


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_argument_is_copied_once_and_read_only_and_a_small_one_is_the_tasks_own(host, order):
    large, small = np.ones((1024, 1024), order=order), host.zeros(5000).numpy()

    def look(large, small):
        small += 1
        return ipcmem.buffer_of(large).pool.stats().used // MiB, large.flags.writeable, large.strides, small[0], large

    results = Parallel(batch_size=1)(delayed(lambda *both: look(*both)[:4])(large, small) for _ in range(8))
    assert set(results) == {(8, False, large.strides, 1)} and not small.any()
    assert Parallel()([delayed(look)(large, small)])[0][4].flags.writeable


def test_so_are_arguments_that_take_most_of_the_pool():
    def names(*arrays):
        return tuple(ipcmem.buffer_of(array)._reference.name for array in arrays)

    arrays = np.ones(20 * MiB, np.uint8), np.ones(20 * MiB, np.uint8)
    assert len(set(Parallel(batch_size=1)(delayed(names)(*arrays) for _ in range(12)))) <= 2  # the first may end early


def test_a_worker_whose_task_has_used_loky_still_ends():
    from ipcmem.joblib import _teams

    def nested():
        return os.getpid(), Parallel(2, "loky")([delayed(abs)(-1)])

    ((pid, inner),) = Parallel()([delayed(nested)()])
    list(map(_teams._dismiss, list(_teams._idle)))
    assert inner == [1] and wait_until(lambda: not is_running(pid))


def test_the_next_call_sees_an_arrays_changes():
    array = np.zeros(MiB)
    with Parallel() as parallel:
        for number in range(3):
            array[:] = number
            assert parallel(delayed(np.max)(array) for _ in range(2)) == [number] * 2


@pytest.mark.parametrize(
    ("options", "seen"),
    [({"mmap_mode": "c"}, 1), ({"max_nbytes": None}, 1), ({"mmap_mode": None}, 1), ({"mmap_mode": "r+"}, 2)],
)
def test_its_options_make_a_large_argument_writable(options, seen):
    def count(array):
        array[0] += 1
        return array[0]

    array = np.zeros(MiB)
    assert each(count, [array] * 2, batch_size=1, pre_dispatch=1, **options) == [1, seen] and not array.any()


def test_tasks_write_into_a_mapped_file(tmp_path):
    output = np.memmap(tmp_path / "output", np.int64, "w+", shape=(4, 2))
    Parallel()(delayed(np.ndarray.fill)(output[row], row) for row in range(4))
    assert output[:, 1].tolist() == [0, 1, 2, 3]


def test_arguments_and_results_may_outgrow_the_pool():
    arrays = [np.full(8 * MiB, number, np.uint8) for number in range(12)] + [np.full(65 * MiB, 12, np.uint8)]
    results = each(lambda array: array + 1, arrays, pre_dispatch="all")
    assert all(np.array_equal(result, array + 1) for result, array in zip(results, arrays, strict=True))


def test_scikit_learn_gives_the_results_that_it_does_on_loky():
    pytest.importorskip("sklearn")
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV, cross_val_score

    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 20))
    y = x @ rng.normal(size=20) + rng.normal(size=8000)

    def scores():
        search = GridSearchCV(Ridge(), {"alpha": [0.1, 1e3]}, cv=2, n_jobs=2).fit(x, y)
        return [*search.cv_results_["mean_test_score"], *cross_val_score(Ridge(), x, y, cv=3, n_jobs=2)]

    ours = scores()
    with joblib.parallel_config(backend="loky"):
        try:
            assert ours == scores()
        finally:
            joblib.externals.loky.get_reusable_executor(reuse=True).shutdown()


def test_a_failure_ends_the_other_tasks_with_their_children_and_the_next_call_works(tmp_path):
    def fail_beside_another(is_bystander):
        if is_bystander:
            (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", str(2 * PATIENCE)]).pid))
            time.sleep(2 * PATIENCE)
        while not (tmp_path / "pid").exists() or not (tmp_path / "pid").read_text():
            time.sleep(0.01)
        raise KeyError("words")

    with Parallel() as parallel:
        with pytest.raises(KeyError, match="words"):
            parallel(map(delayed(fail_beside_another), [True, False]))
        wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))
        with pytest.raises(BrokenProcessPool, match="terminated abruptly"):
            parallel([delayed(os._exit)(1)])
        with pytest.raises(pickle.PicklingError, match="lock"):
            parallel([delayed(id)(threading.Lock())])
    with pytest.raises(ValueError, match="mmap_mode"):
        each(abs, [1], mmap_mode="rw")


UNGUARDED_SCRIPT = """
import os, sys, time, joblib, numpy as np, threadpoolctl, ipcmem.joblib

def look(array):
    files = os.listdir(os.environ["TMPDIR"]) + [line for line in open("/proc/self/maps") if "/dev/shm" in line]
    return os.environ["OMP_NUM_THREADS"], threadpoolctl.threadpool_info()[0]["num_threads"], len(files)

def linger():
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(100)

with joblib.parallel_config(backend="ipcmem", n_jobs=2, inner_max_num_threads=1):
    print(set(joblib.Parallel()(joblib.delayed(look)(np.ones(2**20)) for _ in range(4))), flush=True)
    try:
        joblib.Parallel()(joblib.delayed(linger)() for _ in range(9))
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["the program", "its group"])
def test_an_unguarded_script_limits_blas_writes_no_file_and_takes_ctrl_c(tmp_path, send):
    pytest.importorskip("threadpoolctl")
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    (temporary := tmp_path / "temporary").mkdir()
    env = {**os.environ, "TMPDIR": str(temporary), "OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    options = {"env": env, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, script], **options) as program:
        assert program.stdout.readline() == "{('1', 1, 0)}\n"
        pids = [int(program.stdout.readline()) for _ in range(2)]
        send(program.pid, signal.SIGINT)
        assert program.wait(PATIENCE) == 0 and not any(map(is_running, pids))
        assert program.stdout.readlines()[-1] == "interrupted\n"


def test_without_joblib_the_import_names_the_extra():
    done = python("import sys; sys.modules['joblib'] = None; import ipcmem.joblib", check=False)
    assert 'pip install "ipcmem[joblib]"' in done.stderr
