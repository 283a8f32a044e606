"""The check that ends every test can fail, even for the bugs that the daemon's sweep covers up."""

import sys

import pytest
from support import ROOT, run, using_build

pytestmark = pytest.mark.timeout(400)

# Neither has an assertion of its own that a wrong count could break.
ORDINARY = [
    "test_sharing.py::test_a_read_only_view_stays_read_only[share]",
    "test_queues.py::test_it_behaves_as_a_bounded_queue",
]


@pytest.mark.parametrize(("bug", "says"), [("", "2 passed in"), ("missing drop", "by +1"), ("double drop", "by -2")])
def test_a_planted_counting_bug_fails_the_suite(build, bug, says):
    tests = [ROOT / "tests" / name for name in ORDINARY]
    env = using_build(build, IPCMEM_BUG=bug)
    done = run(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *tests, cwd=build, env=env, check=False)
    assert says in done.stdout and "2 passed" in done.stdout and done.returncode == bool(bug)
