"""Tests with no assertion that a wrong count could break. test_audit.py runs them on a build with such a bug."""

import pickle

import pytest

import ipcmem
from tests.support import dumps, hold, kill, receive


def use(client):
    pickle.loads(dumps(client.pool("host").empty(1)))
    (queue := client.queue()).put(1)
    queue.get()


def test_nobody_dies(client):
    use(client)


@pytest.mark.parametrize("fixture", ["daemon", "own_daemon", "mortal", "target", "serve"])
def test_a_client_dies(request, address, children, fixture):
    daemon = request.getfixturevalue(fixture)
    use(client := ipcmem.connect((daemon(address) if fixture == "serve" else daemon).address))
    worker, pipe = children.talk(hold, client.pool("host"), method="fork")
    receive(pipe)
    kill(worker)
