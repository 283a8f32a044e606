"""Random kills miss narrow windows, so these visit every one. See crash_points.py and server_crash_points.py."""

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


# In a few groups, since each takes a while to start.
@pytest.mark.parametrize(
    "cases",
    [
        "PoolsLife Cut Holes Store Compaction Fenced Channels Rebind",
        "Grants Fork HastyChild Death LastDelivery DeadLetters TakeOver Restart Restarted",
    ],
)
def test_no_step_is_a_bad_place_for_the_server_to_die(build, cases):
    program = ROOT / "tests/server_crash_points.py"
    said = run(sys.executable, program, *cases.split(), env=using_build(build), timeout=300).stdout
    print(said)
    points = dict(line.split() for line in said.splitlines())
    assert sorted(points) == sorted(cases.split()) and all(int(count) >= 3 for count in points.values())


def test_a_request_that_takes_effect_twice_is_caught(build):
    env = using_build(build, IPCMEM_BUG="forgotten replies")
    done = run(sys.executable, ROOT / "tests/server_crash_points.py", "Store", env=env, check=False)
    assert done.returncode and "took effect twice" in done.stderr


def test_a_reordered_step_is_caught(build):
    done = visit(build, "Allocate", "SIGSTOP", bug="record after count")
    assert done.returncode and "a wrong byte" in done.stderr


def test_a_normal_build_has_no_hooks():
    from crash_points import library

    assert not hasattr(library, "ipcmem_crash")
