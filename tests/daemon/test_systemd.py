"""The unit in server/, under a real systemd that runs as a user's manager in namespaces and a cgroup of its own."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import types
import uuid
from pathlib import Path

import pytest

import ipcmem
from tests.support import (
    PATIENCE,
    ROOT,
    MiB,
    cli,
    fill,
    finish,
    hold,
    holds,
    kill,
    kill_server,
    pattern,
    read_stored,
    receive,
    run,
    serving,
    status_of,
    wait_until,
)

UNIT = (ROOT / "server/ipcmem.service").read_text().replace("/opt/ipcmem/bin/ipcmem", f"{sys.executable} -m ipcmem")
SYSTEMD = "/lib/systemd/systemd"

# It takes all processes of its cgroup for its own, and wants to find the machine booted by systemd.
BOOT = f"""
mount -t cgroup2 none /sys/fs/cgroup && mount -t tmpfs none /run && mkdir -p /run/systemd/system &&
exec {SYSTEMD} --user --unit=idle.target --log-target=null
"""


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    (tmp_path / "ipcmem.service").write_text(UNIT)
    assert "ipcmem.service" not in run("systemd-analyze", "verify", tmp_path / "ipcmem.service").stderr


def test_under_a_unit_without_a_store_the_holder_reports_readiness(address, short_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"{short_path}/notify")
        systemd.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        systemd.settimeout(PATIENCE)
        env = {**os.environ, "NOTIFY_SOCKET": f"{short_path}/notify"}
        with serving(address, server_may_die=True, env=env) as daemon:
            said, ((_, _, credentials),), _, _ = systemd.recvmsg(100, 100)
            assert said == b"READY=1" and memoryview(credentials).cast("i")[0] == daemon.pid
            kill_server(daemon)
            assert status_of(address).restarts == 1


@pytest.fixture
def cgroup():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    own = re.search(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    try:
        (group := next(Path(m[1], own[1], f"ipcmem-{uuid.uuid4()}") for m in mounts if m[2] == "cgroup2")).mkdir()
    except (StopIteration, OSError):
        pytest.skip("needs the right to make a cgroup, of version 2")
    yield group
    wait_until(lambda: "populated 0" in (group / "cgroup.events").read_text())
    for directory, _, _ in os.walk(group, topdown=False):
        os.rmdir(directory)


@pytest.fixture
def service(short_path, cgroup):
    """Only what a user's manager cannot do is left out of the unit, and its store is smaller."""
    if not os.path.exists(SYSTEMD) or run("sh", "-c", "unshare -Cm true", check=False).returncode:
        pytest.skip("needs systemd, and the right to make namespaces")
    config, units = Path(short_path, "ipcmem.toml"), Path(short_path, "units")
    address = f"ipc://{short_path}/ipcmem/ctl"
    config.write_text(f'address = "{address}"\n')
    unit = re.sub(r"^(User|Protect\w+|LimitNOFILE)=.*", "", UNIT, flags=re.MULTILINE).replace("16384", "48")
    unit = unit.replace("[Unit]", "[Unit]\nDefaultDependencies=no").replace("/etc/ipcmem.toml", str(config))
    unit = unit.replace("[Service]", f"[Service]\nWorkingDirectory={ROOT}\nStandardError=append:{short_path}/log")
    units.mkdir()
    (units / "ipcmem.service").write_text(unit)
    (units / "idle.target").write_text("[Unit]\n")
    env = {"XDG_RUNTIME_DIR": short_path, "HOME": short_path, "SYSTEMD_UNIT_PATH": str(units)}
    env |= {"SYSTEMD_GENERATOR_PATH": str(units / "none"), "SYSTEMD_ENVIRONMENT_GENERATOR_PATH": str(units / "none")}
    join = f'echo $$ > {cgroup}/cgroup.procs && exec unshare -Cm sh -c "$0"'

    def systemctl(*arguments):
        return run("systemctl", "--user", *arguments, "ipcmem", env=env | {"SYSTEMCTL_FORCE_BUS": "0"}).stdout.strip()

    with subprocess.Popen(["sh", "-c", join, BOOT], env=os.environ | env) as systemd:
        try:
            wait_until(lambda: Path(short_path, "systemd/private").exists() or systemd.poll() is not None)
            if systemd.poll() is not None:
                pytest.skip("systemd does not start here")
            systemctl("start")
            yield types.SimpleNamespace(address=address, config=config, systemctl=systemctl, systemd=systemd)
        finally:
            with contextlib.suppress(AssertionError):
                systemctl("stop")
            systemd.kill()
    assert "Traceback" not in (log := Path(short_path, "log").read_text()), log


def test_systemd_keeps_everything_through_crashes_and_restarts(service, children):
    client = ipcmem.connect(service.address)
    pool, jobs = client.pool("host"), client.queue()
    client.store["kept"] = pool.copy_from(pattern(1))
    jobs.put("waiting")
    status = status_of(service.address)
    assert status.pid == status.server_pid == int(service.systemctl("show", "--value", "-pMainPID"))

    worker, pipe = children.talk(hold, client.register_pool("other", kind="host"), method="fork")
    receive(pipe)
    os.kill(status.server_pid, signal.SIGSTOP)
    kill(worker)  # whose pidfd and socket systemd must not drop
    os.kill(status.server_pid, signal.SIGKILL)
    wait_until(lambda: client.pool("other").stats().used == 0)

    with service.config.open("a") as config:
        config.write('[[pool]]\nname = "added"\nkind = "host"\n')
    service.systemctl("restart")
    assert client.pool("added").kind == "host"
    cli("restart", "--address", service.address)
    service.config.write_text("nonsense")
    service.systemctl("restart")  # which cannot be refused, so the settings stay

    assert status_of(service.address).restarts == 4 and jobs.get_nowait() == "waiting"
    finish(children.start(read_stored, service.address))
    service.systemctl("stop")
    with pytest.raises(ipcmem.DaemonUnavailable):
        jobs.get(timeout=PATIENCE)


def test_a_full_store_is_a_clear_refusal_and_loses_nothing(service):
    client = ipcmem.connect(service.address)
    held = fill(lambda seed: client.register_pool(str(seed), kind="host", capacity=MiB).copy_from(pattern(seed)))
    with pytest.raises(ipcmem.PoolExhausted, match="FileDescriptorStoreMax"):
        client.register_pool("more", kind="host").empty(MiB)
    cli("restart", "--address", service.address)
    assert len(held) > 20 and all(holds(buffer, seed) for seed, buffer in enumerate(held))
    with held[-1].allocation_handle() as handle:
        assert os.pread(handle.fd, handle.nbytes, handle.offset) == pattern(len(held) - 1).tobytes()
