"""Random kills miss narrow windows, so these visit every one. See crash_points.py."""

import fcntl
import shutil
import sys

import pytest
from crash_points import CASES
from support import ROOT, run

pytestmark = pytest.mark.timeout(400)

# The test build can be told to write an allocation's record after its count instead of before.
RIGHT_ORDER = """\
        write_record(t, record, HELD, index)
        generation[0] = generation_of(word) + 1
        if cas(&block.word, word, generation[0] << GENERATION_SHIFT | 1):
"""
EITHER_ORDER = """\
        if not ipcmem_reordered:
            write_record(t, record, HELD, index)
        generation[0] = generation_of(word) + 1
        if cas(&block.word, word, generation[0] << GENERATION_SHIFT | 1):
            if ipcmem_reordered:
                write_record(t, record, HELD, index)
"""
SWITCH = 'cdef extern from *:\n    "int ipcmem_reordered;"\n    int ipcmem_reordered\n'


@pytest.fixture(scope="session")
def build(tmp_path_factory, worker_id):
    """One for all of xdist's workers."""
    pytest.importorskip("Cython")
    base = tmp_path_factory.getbasetemp()
    directory = (base if worker_id == "master" else base.parent) / "crash-points"
    with open(f"{directory}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not list(directory.glob("ipcmem/ledger/core.*.so")):
            shutil.copytree(ROOT / "ipcmem", directory / "ipcmem", ignore=shutil.ignore_patterns("*.so"))
            shutil.copy(ROOT / "setup.py", directory)
            steps = directory / "ipcmem/ledger/steps.pxd"
            assert RIGHT_ORDER in steps.read_text()
            steps.write_text(SWITCH + steps.read_text().replace(RIGHT_ORDER, EITHER_ORDER))
            env = {"CFLAGS": "-O0 -g0 -DIPCMEM_CRASH_POINTS"}
            run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=directory, env=env, timeout=300)
    return directory


def visit(build, *arguments, check=True):
    return run(sys.executable, ROOT / "tests/crash_points.py", *arguments, env={"PYTHONPATH": str(build)}, check=check)


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_no_step_is_a_bad_place_to_die_or_stop(build, case, signal):
    points = int(visit(build, case, signal).stdout.split()[-1])
    print(points, "crash points")
    assert points >= 5


def test_a_reordered_step_is_caught(build):
    done = visit(build, "Allocate", "SIGSTOP", "--reordered", check=False)
    assert done.returncode and "a wrong byte" in done.stderr


def test_a_normal_build_has_no_hooks():
    from crash_points import library

    assert not hasattr(library, "ipcmem_crash")
