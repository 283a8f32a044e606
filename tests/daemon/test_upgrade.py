"""`ipcmem restart` from an earlier release, and the user's own daemon, whose data outlasts a logout.

With $IPCMEM_RELEASE, a built checkout of the last release, these start from that. Otherwise a copy of this one
stands in for it, with that release's address and protocol.
"""

import os
import shutil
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
for line in sys.stdin:
    print(eval(line), flush=True)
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
jobs.put({"large": np.arange(5000), "small": np.arange(3), "bytes": memoryview(bytearray(9000)), "queue": jobs})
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
            "address.py": ("address = cls.parse(os.path.join(base,", "address = cls.former() or (os.path.join(base,"),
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


def test_a_restart_moves_the_users_daemon_with_all_it_holds_and_serves_its_old_worker(user):
    user.install_earlier()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", FILL], env=os.environ | user.env, cwd=user.home, **pipes) as worker:

        def ask(expression):
            worker.stdin.write(expression + "\n")
            return worker.stdout.readline().strip()

        assert worker.stdout.readline() == f"ipc://{user.former}\n"
        user.install(ROOT)
        assert (
            "run `ipcmem restart`"
            in python("import ipcmem; ipcmem.connect(timeout=0)", check=False, **user.options).stderr
        )
        assert user.own in cli("restart", **user.options).stdout
        python(CHECK, **user.options)
        assert ask("[len(each) for each in list(jobs.get().values())[:3]]") == "[5000, 3, 9000]"
        cli("restart", **user.options)
        assert ask("list(client.store)") == "['kept']"
        worker.stdin.close()
    user.log_out()
    assert python("import ipcmem; print(*ipcmem.connect().store)", **user.options).stdout == "kept\n"


@pytest.mark.parametrize("flags", [[], ["--address"]], ids=["by default", "by its flag"])
def test_a_service_at_the_former_address_moves_to_where_the_command_expects_it(user, flags):
    user.install_earlier()
    command = [sys.executable, "-m", "ipcmem", "serve", *flags, *[user.former] * len(flags)]
    with subprocess.Popen(
        command, env=os.environ | user.env, cwd=user.home, stderr=subprocess.PIPE, text=True
    ) as daemon:
        try:
            assert any("listening" in line for line in daemon.stderr)
            user.install(ROOT)
            (other := user.home / "other").mkdir()
            user.env["IPCMEM_TMPDIR"] = str(other)
            assert ["has moved" in cli("restart", **user.options).stdout for _ in range(2)] == [True, False]
            assert pid_at(**user.options) == daemon.pid
        finally:
            daemon.kill()


def test_beside_another_daemon_of_the_user_it_stays_where_it_is_and_says_how_to_reach_it(user):
    user.install(ROOT)
    python("import ipcmem; ipcmem.connect().store['new'] = 1", **user.options)
    user.install_earlier()
    python("import ipcmem; ipcmem.connect().store['old'] = 1", **user.options)
    user.install(ROOT)
    done = cli("restart", check=False, **user.options)
    assert done.returncode == 1 and f"IPCMEM_ADDRESS=ipc://{user.former}" in done.stderr
    assert [value.name for address in (user.own, user.former) for value in status_of(address).values] == ["new", "old"]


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
