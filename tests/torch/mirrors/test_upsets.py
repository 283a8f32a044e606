"""A mirror beside Ctrl-C, forks, kills, a restart and a lack of memory."""

import contextlib
import itertools
import os
import re
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import ipcmem
from tests.support import MiB, finish, in_a_child, kill, linger, receive, restart, succeeds, wait_until
from tests.torch.mirrors.model import TOKENS, Model, agrees, nn, on_meta, torch

# isort: split
from ipcmem.torch import Mirror, _versions, share_module


def test_ctrl_c_in_a_refresh_or_a_wake_leaves_a_whole_version(client, publish, where, monkeypatch):
    def interrupted(pairs, device):
        monkeypatch.undo()
        _versions.copy_all(list(pairs)[:2], device)
        raise KeyboardInterrupt

    model = publish()
    mirror = Mirror(client, "model", on_meta(), device=where)
    publish()
    for step in (mirror.refresh, lambda: (mirror.sleep(), mirror.wake())):
        monkeypatch.setattr(_versions, "copy_all", interrupted)
        with pytest.raises(KeyboardInterrupt):
            step()
        assert mirror.asleep == (step != mirror.refresh)
        mirror.wake()
        assert agrees(mirror, model, where)


@pytest.mark.parametrize("step", ["sleep", "wake"])
def test_ctrl_c_at_any_line_of_a_sleep_or_a_wake_is_mended_by_the_next(client, step):
    def interrupt(frame, event, _):
        if event == "line" and next(lines) == chosen:
            raise KeyboardInterrupt
        return interrupt if frame.f_code.co_name in (step, "set_barred", "_fall_asleep") else None

    share_module(client, "model", model := Model())
    mirror = Mirror(client, "model", device="cpu")
    for chosen in itertools.count():
        lines = itertools.count()
        if step == "wake":
            mirror.sleep()
        with contextlib.suppress(KeyboardInterrupt), torch.enable_grad():
            sys.settrace(interrupt)
            getattr(mirror, step)()
        sys.settrace(None)
        mirror.wake()
        assert agrees(mirror, model) and not mirror.asleep
        if next(lines) <= chosen:
            break
    assert chosen > 40


def test_a_child_that_is_forked_beside_another_threads_step_finds_the_mirror_whole(client, publish, monkeypatch):
    def slowly(pairs, device):
        monkeypatch.undo()
        has_begun.set()
        time.sleep(0.2)
        _versions.copy_all(pairs, device)

    def check():
        torch.set_num_threads(1)
        signal.alarm(30)
        assert agrees(mirror, model) and not mirror.refresh()
        mirror.sleep()

    publish()
    mirror, has_begun, model = Mirror(client, "model", on_meta(), device="cpu"), threading.Event(), publish()
    monkeypatch.setattr(_versions, "copy_all", slowly)
    (thread := threading.Thread(target=mirror.refresh)).start()
    assert has_begun.wait(30)
    assert succeeds(in_a_child(check))
    thread.join()


def private_bytes(field="RssAnon"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def sleep_and_wake_with_no_room(client):
    mirror = Mirror(client, "model", device="cpu")
    awake, limits = private_bytes(), resource.getrlimit(resource.RLIMIT_DATA)
    mirror.sleep()
    assert awake - private_bytes() > 62 * MiB
    resource.setrlimit(resource.RLIMIT_DATA, (private_bytes("VmData") + 32 * MiB, limits[1]))
    with pytest.raises(ipcmem.PoolExhausted, match="a mirror needs 64 MiB"):
        mirror.wake()
    with pytest.raises(RuntimeError, match="asleep"):
        mirror.module(TOKENS)
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    mirror.wake()
    assert mirror.module(TOKENS).numpy().min() == 3 and not mirror.asleep
    del mirror
    assert awake - private_bytes() > 62 * MiB


def test_sleep_gives_the_memory_back_and_a_wake_without_any_sleeps_on(client, children):
    share_module(client, "model", nn.Embedding.from_pretrained(torch.full((4096, 4096), 3.0)))
    finish(children.start(sleep_and_wake_with_no_room, client))


def test_a_forked_child_has_a_mirror_of_its_own(client, publish):
    def change():
        torch.set_num_threads(1)
        other = publish()
        assert mirror.refresh() and agrees(mirror, other)
        mirror.sleep()

    model = publish()
    mirror = Mirror(client, "model", on_meta(), device="cpu")
    assert succeeds(in_a_child(change)) and agrees(mirror, model)


def test_it_follows_across_a_restart(mortal):
    client = ipcmem.connect(mortal.address)
    share_module(client, "model", Model())
    mirror = Mirror(client, "model", device="cpu")
    mirror.sleep()
    restart(mortal)
    share_module(client, "model", model := Model())
    assert mirror.refresh()
    mirror.wake()
    assert agrees(mirror, model)


def hold_a_mirror(pipe, client, where, is_asleep):
    mirror = Mirror(client, "model", device=where)
    if is_asleep:
        mirror.sleep()
    pipe.send(mirror.version)
    linger()


@pytest.mark.parametrize("is_asleep", [False, True])
def test_a_killed_mirror_leaks_nothing(client, host, children, where, is_asleep):
    version = share_module(client, "model", Model())
    worker, pipe = children.talk(hold_a_mirror, client, where, is_asleep)
    assert receive(pipe) == version
    client.store.clear()
    assert host.stats().used
    kill(worker)
    wait_until(lambda: not host.stats().used)


def die_before_naming_the_copy(client):
    from ipcmem.client import store

    store.fences_in = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    share_module(client, "model", Model())


def test_a_publisher_that_dies_in_mid_update_leaves_the_old_version(client, host, children):
    share_module(client, "model", model := Model())
    mirror, used = Mirror(client, "model", device="cpu"), host.stats().used
    (publisher := children.start(die_before_naming_the_copy, client)).join()
    assert publisher.exitcode == -signal.SIGKILL and not mirror.refresh()
    assert agrees(mirror, model) and agrees(Mirror(client, "model", device="cpu"), model)
    wait_until(lambda: host.stats().used == used)
