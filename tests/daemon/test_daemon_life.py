"""A daemon among cleaners, hang-ups, crowds, odd starters and batch jobs."""

import contextlib
import os
import resource
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import ipcmem
from tests.support import (
    OWN_FOLDER,
    PATIENCE,
    MiB,
    cli,
    finish,
    is_running,
    pattern,
    pid_at,
    python,
    read_stored,
    serving,
    status_of,
    stop_all_under,
    suspend,
    wait_until,
)


@pytest.mark.parametrize("removed", ["ctl", "ctl.fd", ""])
@pytest.mark.unaudited("it ends its daemon")
def test_a_socket_that_was_cleaned_away_is_bound_again(short_path, children, removed):
    directory = Path(short_path, "run")
    with serving(address := f"ipc://{directory}/ctl") as daemon:
        client = ipcmem.connect(address)
        Path(directory, removed).unlink() if removed else shutil.rmtree(directory)
        client.store["kept"] = client.pool("host").copy_from(pattern(1, MiB))
        finish(children.start(read_stored, address))
        assert directory.stat().st_mode & 0o777 == 0o700
        cli("stop", "--address", address)
        assert daemon.wait(PATIENCE) == 0 and "bound again" in daemon.stderr.read()
    assert not os.listdir(directory)


def test_a_second_daemon_does_not_start_in_the_place_of_one_that_lost_its_socket(short_path):
    with serving(address := f"ipc://{short_path}/run/ctl") as first:
        suspend(server := status_of(address).server_pid)
        shutil.rmtree(f"{short_path}/run")
        second = cli("serve", "--address", address, check=False)
        assert second.returncode == 1 and f"(pid {first.pid}) still serves" in second.stderr
        os.kill(server, signal.SIGCONT)
        assert ipcmem.connect(address, timeout=PATIENCE).pools() == []


def stay_connected(pipe, address):
    ipcmem.connect(address)
    pipe.send("connected")
    pipe.recv()


@pytest.mark.unaudited("it ends its daemon")
def test_a_daemon_that_nobody_can_reach_ends_with_its_last_client(short_path, children):
    with serving(address := f"ipc://{short_path}/gone/run/ctl") as daemon:
        _, pipe = children.talk(stay_connected, address)
        pipe.recv()
        shutil.rmtree(f"{short_path}/gone")
        assert "cannot be bound again" in daemon.stderr.readline() and daemon.poll() is None
        pipe.send("leave")
        assert daemon.wait(PATIENCE) == 0 and "nobody can reach" in daemon.stderr.read()
    assert not os.listdir(short_path)


def test_a_daemon_that_nobody_can_reach_keeps_its_values_until_somebody_can(short_path):
    with serving(address := f"ipc://{short_path}/gone/run/ctl") as daemon:
        python("import ipcmem, sys; ipcmem.connect(sys.argv[1]).store['kept'] = 5", address)
        shutil.rmtree(f"{short_path}/gone")
        assert any("cannot be bound again" in line for line in daemon.stderr)
        time.sleep(1)
        os.mkdir(f"{short_path}/gone")
        assert ipcmem.connect(address, timeout=PATIENCE).store["kept"] == 5


def test_a_daemon_under_nohup_outlives_a_hang_up(address):
    with serving(address, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) as daemon:
        daemon.send_signal(signal.SIGHUP)
        assert status_of(address).pid == daemon.pid


@pytest.mark.unaudited("it ends its daemon")
def test_ctrl_c_again_and_again_prints_no_traceback(address):
    with serving(address) as daemon:
        while daemon.poll() is None:
            daemon.send_signal(signal.SIGINT)
            time.sleep(0.0005)
        assert (daemon.returncode, "Traceback" in daemon.stderr.read()) == (0, False)


def keep_busy(address, number):
    with contextlib.suppress(ipcmem.IpcMemError):
        client = ipcmem.connect(address)
        while True:
            pool = client.register_pool(f"p{number}", kind="host")
            client.store[str(number)] = pool.zeros((number + 1) * 12 * MiB)
            del client.store[str(number)]
            client.remove_pool(pool) if number % 2 else pool.trim()


@pytest.mark.unaudited("it ends its daemon")
def test_stopping_a_busy_daemon_prints_no_traceback(address):
    with serving(address) as daemon:
        threads = [threading.Thread(target=keep_busy, args=(address, number)) for number in range(4)]
        for thread in threads:
            thread.start()
        stop = cli("stop", "--address", address)
        assert not stop.stderr and "Traceback" not in (log := daemon.communicate(timeout=PATIENCE)[1]), log
        for thread in threads:
            thread.join()


@pytest.fixture
def own(short_path):
    """The environment of a user with no daemon yet."""
    yield {"IPCMEM_TMPDIR": short_path}
    stop_all_under(short_path)


CROWD = """
import os, ipcmem.client, ipcmem.daemon.launch as launch
start, (wait, go) = launch._start, os.pipe()
launch._start = lambda *arguments, **options: os.write(1, b"started\\n") and start(*arguments, **options)
for _ in range(24):
    if not os.fork():
        os.read(wait, 1)
        os.write(1, f"{ipcmem.connect().pool('host').uuid}\\n".encode())
        os._exit(0)
os.write(go, bytes(24))
for _ in range(24):
    os.wait()
"""


def test_a_crowd_of_programs_starts_one_daemon(own):
    said = python(CROWD, env=own).stdout.split()
    assert said.count("started") == 1 and len(said) == 25 and len(set(said)) == 2


def test_the_users_daemon_is_found_again_after_its_directory_was_cleaned(own, short_path):
    python("import ipcmem; ipcmem.connect().store['kept'] = 5", env=own)
    code = (
        "import shutil, sys, ipcmem.client; shutil.rmtree(sys.argv[1]); print(ipcmem.connect(timeout=60).store['kept'])"
    )
    assert python(code, f"{short_path}/{OWN_FOLDER}", env=own).stdout == "5\n"


ODD_STARTER = """
import os, resource, signal, ipcmem
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
signal.signal(signal.SIGHUP, signal.SIG_IGN)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
for limit, soft in (resource.RLIMIT_FSIZE, 1 << 20), (resource.RLIMIT_CPU, 100), (resource.RLIMIT_AS, 64 << 30):
    resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))
ipcmem.connect().pool("host").zeros(4 << 20)
"""


def test_the_users_daemon_keeps_none_of_its_starters_limits_or_signal_mask(own):
    python(ODD_STARTER, env=own)
    status = status_of(f"{own['IPCMEM_TMPDIR']}/{OWN_FOLDER}/ctl")
    for pid in (status.pid, status.server_pid):
        limits = [resource.prlimit(pid, getattr(resource, f"RLIMIT_{name}")) for name in ("FSIZE", "CPU", "AS")]
        assert all(soft == hard for soft, hard in limits)
        assert os.sched_getaffinity(pid) >= os.sched_getaffinity(0)
    os.kill(status.pid, signal.SIGHUP)
    wait_until(lambda: not is_running(status.pid) and not is_running(status.server_pid))


def test_each_batch_job_has_a_daemon_of_its_own(own, short_path):
    code = "import ipcmem; print(ipcmem.connect().address)"
    jobs = [{"SLURM_JOB_ID": "17"}, {"SLURM_JOB_ID": "17"}, {"PBS_JOBID": "18[2].head/../x"}, {}]
    addresses = [python(code, env=own | job).stdout.strip() for job in jobs]
    assert addresses[0] == addresses[1] and len(set(addresses)) == 3
    assert {os.path.dirname(address) for address in addresses} == {f"ipc://{short_path}/{OWN_FOLDER}"}
    assert pid_at(env=own | jobs[0]) == status_of(addresses[0]).pid != status_of(addresses[3]).pid


def test_nothing_needs_the_names_that_some_pythons_lack(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("""
import fcntl, os, signal
for module in fcntl, os, signal:
    for name in dir(module):
        if name.startswith(("pidfd_", "memfd_", "MFD_")) or "SEAL" in name:
            delattr(module, name)
""")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "CUDA_VISIBLE_DEVICES": ""}
    assert "AttributeError" in python("import os; os.pidfd_open", env=env, check=False).stderr
    assert "every byte was right" in cli("doctor", env=env).stdout
