"""Random kills miss narrow windows, so these visit every one. See crash_points.py."""

import sys

import pytest
from crash_points import CASES
from support import ROOT, run, using_build

pytestmark = pytest.mark.timeout(400)


def visit(build, *arguments, bug=""):
    env = using_build(build, IPCMEM_BUG=bug)
    return run(sys.executable, ROOT / "tests/crash_points.py", *arguments, env=env, check=not bug)


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_no_step_is_a_bad_place_to_die_or_stop(build, case, signal):
    points = int(visit(build, case, signal).stdout.split()[-1])
    print(points, "crash points")
    assert points >= 5


def test_a_reordered_step_is_caught(build):
    done = visit(build, "Allocate", "SIGSTOP", bug="record after count")
    assert done.returncode and "a wrong byte" in done.stderr


def test_a_normal_build_has_no_hooks():
    from crash_points import library

    assert not hasattr(library, "ipcmem_crash")
