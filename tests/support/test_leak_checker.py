"""The check that ends every test can fail, even for the bugs that the daemon's sweep covers up."""

import sys

import pytest

from tests.support import ROOT, run, using_build

pytestmark = pytest.mark.timeout(400)

# Neither has an assertion of its own that a wrong count could break.
ORDINARY = [
    "client/objects/test_sharing.py::test_a_read_only_view_stays_read_only[share]",
    "client/channels/test_queues.py::test_it_behaves_as_a_bounded_queue",
]


@pytest.mark.parametrize(("bug", "says"), [("", "2 passed in"), ("missing drop", "by +1"), ("double drop", "by -2")])
def test_a_planted_counting_bug_fails_the_suite(build, bug, says):
    tests = [ROOT / "tests" / name for name in ORDINARY]
    env = using_build(build, IPCMEM_BUG=bug)
    options = ["-p", "no:cacheprovider", "--import-mode=append"]  # or this tree's ipcmem would come before the build's
    done = run(sys.executable, "-m", "pytest", *options, *tests, cwd=build, env=env, check=False)
    assert says in done.stdout and "2 passed" in done.stdout and done.returncode == bool(bug)
