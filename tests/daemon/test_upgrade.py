"""`ipcmem restart` from an earlier release, and the user's own daemon, whose data outlasts a logout.

With $IPCMEM_RELEASE, a built checkout of the last release, these start from that. Otherwise a copy of this one
stands in for it, with that release's protocol and address.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ipcmem import protocol
from tests.support import (
    OWN_FOLDER,
    PATIENCE,
    ROOT,
    cli,
    is_running,
    pid_at,
    python,
    status_of,
    stop_all_under,
    wait_until,
)

RELEASE = os.environ.get("IPCMEM_RELEASE")

FILL = """
import contextlib, sys, numpy as np, ipcmem
client = ipcmem.connect()
pool, jobs = client.pool("host"), client.queue("jobs", max_deliveries=1)
item = {
    "large": np.arange(1 << 20), "small": np.arange(3), "odd": np.arange(3, dtype="uint8"), "text": "text",
    "buffer": pool.copy_from(np.arange(5)), "view": pool.copy_from(np.arange(2000)).numpy(), "queue": client.queue(),
    "shared": client.share([np.arange(2000), np.arange(4)]), "pool": pool, "bytes": memoryview(bytearray(9000)),
}
client.store["kept"] = item
for _ in range(3):
    jobs.put(item)
print(client.address, flush=True)
sys.stdin.read()
assert list(client.store) == ["kept"]
"""
CHECK = """
import contextlib, numpy as np, ipcmem
def check(item):
    arrays = [*(item[name] for name in "large small odd buffer view".split()), *item["shared"]]
    assert [len(array) for array in arrays] == [1 << 20, 3, 3, 5, 2000, 2000, 4]
    assert all(np.array_equal(array, np.arange(len(array))) for array in arrays)
    assert (item["text"], item["pool"].name, item["queue"].qsize(), len(item["bytes"])) == ("text", "host", 0, 9000)
client = ipcmem.connect()
jobs = client.queue("jobs")
check(client.store["kept"]), check(jobs.get_nowait())
for writable in (None, True):
    with contextlib.suppress(OSError), jobs.claim(0, writable=writable) as item:
        check(item)
        raise OSError
    check(jobs.dead_letter.get_nowait())
"""


class User:
    """One with a login, and an installation that can be upgraded."""

    def __init__(self, home):
        self.home, self.installed = Path(home), Path(home, "installed")
        (runtime := self.home / "run").mkdir()
        self.env = {"XDG_RUNTIME_DIR": str(runtime), "IPCMEM_TMPDIR": home, "CUDA_VISIBLE_DEVICES": ""}
        self.env["PYTHONPATH"] = os.pathsep.join([str(self.installed), *filter(None, sys.path)])
        self.options = {"env": self.env, "cwd": home}
        self.former, self.own = f"{runtime}/ipcmem/ctl", f"{home}/{OWN_FOLDER}/ctl"

    def install(self, source):
        shutil.rmtree(self.installed, ignore_errors=True)
        shutil.copytree(Path(source, "ipcmem"), self.installed / "ipcmem")

    def install_earlier(self):
        self.install(RELEASE or ROOT)
        changes = {
            "protocol.py": (f"\nVERSION = {protocol.VERSION}", f"\nVERSION = {protocol.VERSION - 1}"),
            "settings/address.py": ("cls._in_login()", f"cls({self.former!r})"),
        }
        for name, (old, new) in () if RELEASE else changes.items():
            text = (path := self.installed / "ipcmem" / name).read_text()
            assert old in text
            path.write_text(text.replace(old, new))

    def log_out(self):
        shutil.rmtree(self.env.pop("XDG_RUNTIME_DIR"))


@pytest.fixture
def user(short_path):
    yield User(short_path)
    stop_all_under(short_path)
    stop_all_under(f"{short_path}/run")


def test_a_restart_names_the_old_workers_and_keeps_everything_once_they_have_ended(user):
    user.install_earlier()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FILL], env=os.environ | user.env, cwd=user.home, **pipes) as worker:
        assert worker.stdout.readline() == f"ipc://{user.former}\n"
        user.install(ROOT)
        unserved = python("import ipcmem; ipcmem.connect()", check=False, **user.options)
        assert "ProtocolError" in unserved.stderr and not os.path.exists(user.own)
        refused = cli("restart", check=False, **user.options)
        assert refused.returncode == 1 and refused.stderr.endswith(f"End them first: pid {worker.pid} (-c)\n")
    assert worker.returncode == 0
    cli("restart", **user.options)
    python(CHECK, **user.options)
    cli("restart", **user.options)
    assert python("import ipcmem; print(*ipcmem.connect().store)", **user.options).stdout == "kept\n"


def test_an_earlier_daemon_is_the_users_own_in_the_next_login_too_until_it_stops(user):
    user.install_earlier()
    python("import ipcmem; ipcmem.connect().store['kept'] = 1", **user.options)
    user.install(ROOT)
    cli("restart", **user.options)
    server, look = status_of(user.former).server_pid, "import ipcmem; print(ipcmem.connect().address)"
    os.kill(server, signal.SIGSTOP)  # so that it has not bound its socket again when the login looks for it
    shutil.rmtree(os.path.dirname(user.former))
    found = python("from ipcmem.settings.address import Address; print(Address.per_user())", **user.options)
    os.kill(server, signal.SIGCONT)
    assert found.stdout == python(look, **user.options).stdout == f"ipc://{user.former}\n"
    cli("stop", **user.options)
    assert python(look, **user.options).stdout == f"ipc://{user.own}\n"


@pytest.mark.parametrize("flags", [[], ["--address"]], ids=["by default", "by its flag"])
def test_a_service_stays_at_its_address_although_the_default_has_changed(user, flags):
    user.install_earlier()
    command = [sys.executable, "-m", "ipcmem", "serve", *flags, *[user.former] * len(flags)]
    with subprocess.Popen(
        command, env=os.environ | user.env, cwd=user.home, stderr=subprocess.PIPE, text=True
    ) as daemon:
        try:
            assert any("listening" in line for line in daemon.stderr)
            user.install(ROOT)
            cli("restart", **user.options)
            assert status_of(user.former).pid == daemon.pid
        finally:
            daemon.kill()


@pytest.mark.parametrize("keep", ["store['kept'] = None", "queue('kept').put(None)"])
def test_the_users_daemon_is_crons_too_and_stops_only_once_it_is_empty(user, keep):
    start = "import ipcmem, ipcmem.daemon.launch; ipcmem.daemon.launch.IDLE_SECONDS = 0.1; client = ipcmem.connect(); "
    python(f"{start} client.queue('empty'); client.{keep}", **user.options)
    pid = pid_at(**user.options)
    user.log_out()
    time.sleep(1.2)  # two of the daemon's rounds
    assert status_of(user.own).pid == pid
    python(f"{start} client.store.clear(); client.queue('kept').delete()", **user.options)
    wait_until(lambda: not is_running(pid), PATIENCE)


def test_a_base_directory_that_is_none_is_refused(user):
    done = cli("status", env={"IPCMEM_TMPDIR": "relative"}, check=False)
    assert done.returncode == 2 and "IPCMEM_TMPDIR must be the absolute path" in done.stderr
