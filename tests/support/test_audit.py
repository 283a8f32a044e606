"""The check that ends every test can fail, even for the bugs that the daemon's sweep covers up."""

import pickle
import sys

import pytest

import ipcmem
from tests.support import ROOT, audit, dumps, kill_server, run, using_build


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("bug", "chosen", "cases", "says"),
    [
        ("", "nobody or own_daemon", 2, ""),
        ("missing drop", "dies", 6, "+1"),
        ("double drop", "nobody or own_daemon", 2, "-1"),
    ],
)
def test_a_planted_counting_bug_fails_the_suite_on_every_daemon_and_beside_a_death(build, bug, chosen, cases, says):
    options = ["-p", "no:cacheprovider", "--import-mode=append"]  # or this tree's ipcmem would come before the build's
    command = [sys.executable, "-m", "pytest", *options, "-k", chosen, ROOT / "tests/support/audit_cases.py"]
    done = run(*command, cwd=build, env=using_build(build, IPCMEM_BUG=bug), check=False)
    errors = [line for line in done.stdout.splitlines() if line.startswith("E ") and "Error" in line]
    assert f"{cases} passed" in done.stdout and done.returncode == bool(bug), done.stdout
    assert [f"the counts were off by {says}," in line for line in errors] == [True] * cases * bool(bug), done.stdout


def test_a_daemon_of_a_tests_own_may_keep_what_has_a_name_and_nothing_else(own_daemon, monkeypatch):
    client = ipcmem.connect(own_daemon.address)
    with audit.audited(own_daemon.address):
        client.store["value"] = client.pool("host").empty(1)
        client.queue("queue").put(client.pool("host").empty(1))
        client.topic("topic")
    with monkeypatch.context() as patch:
        patch.setattr(audit, "SECONDS", 0.05)
        with pytest.raises(AssertionError, match=r"still in use.*host.*512"), audit.audited(own_daemon.address):
            ticket = dumps(client.pool("host").empty(1))
    pickle.loads(ticket)


def test_a_server_must_not_die_unless_the_test_says_so(mortal):
    with pytest.raises(AssertionError, match="the server crashed"), audit.audited(mortal.address):
        kill_server(mortal)
