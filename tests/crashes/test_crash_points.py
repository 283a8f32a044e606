"""Random kills miss narrow windows, so these visit every one. See crash_points.py and server_crash_points.py."""

import sys

import pytest

from tests.crashes.cases import CASES
from tests.support import run, using_build
from tests.support.faulty_build import crash_pointers

pytestmark = pytest.mark.timeout(400)

# In a few groups, since each takes a while to start.
GROUPS = [" ".join(case.__name__ for case in CASES[start::3]) for start in range(3)]
SERVERS_GROUPS = [
    "PoolsLife Cut Holes Store Compaction Fenced Channels Caches Rebind",
    "Grants Fork HastyChild Death LastDelivery DeadLetters TakeOver Restart Restarted",
]


def visit(build, program, *arguments, bug=""):
    env = using_build(build, IPCMEM_BUG=bug)
    return run(
        sys.executable, "-m", f"tests.crashes.{program}", *arguments, cwd=build, env=env, check=not bug, timeout=300
    )


def assert_visited(done, cases, least):
    print(done.stdout)
    points = dict(line.split() for line in done.stdout.splitlines())
    assert sorted(points) == sorted(cases.split()) and all(int(count) >= least for count in points.values())


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("cases", GROUPS)
def test_no_step_is_a_bad_place_to_die_or_stop(build, cases, signal):
    assert_visited(visit(build, "crash_points", signal, *cases.split()), cases, 5)


@pytest.mark.parametrize("cases", SERVERS_GROUPS)
def test_no_step_is_a_bad_place_for_the_server_to_die(build, cases):
    assert_visited(visit(build, "server_crash_points", *cases.split()), cases, 3)


def test_a_request_that_takes_effect_twice_is_caught(build):
    done = visit(build, "server_crash_points", "Store", bug="forgotten replies")
    assert done.returncode and "took effect twice" in done.stderr


def test_a_reordered_step_is_caught(build):
    done = visit(build, "crash_points", "SIGSTOP", "Allocate", bug="record after count")
    assert done.returncode and "a wrong byte" in done.stderr


def test_a_normal_build_has_no_hooks():
    assert not list(crash_pointers("ipcmem."))
