"""The configuration file, metrics, and the commands that an operator uses."""

import argparse
import json
import os
import pickle
import pty
import select
import signal
import subprocess
import sys

import pytest

import ipcmem
from ipcmem.server.config import options
from tests.support import ROOT, MiB, cli, dumps, free_port, hold, kill, receive, scrape, serving, wait_until

CLEAN = 'address = "ipc:///tmp/x/ctl"\nallow_uid = [7]\n[[pool]]\nname = "é"\nkind = "host"\ncapacity = "1536MiB"\n'


def read(tmp_path, data, *, address=None, pools=(), uids=()):
    (tmp_path / "c.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    flags = {"address": address, "pool": list(pools), "allow_uid": list(uids), "allow_gid": [], "metrics": None}
    return options(argparse.Namespace(config=tmp_path / "c.toml", **flags))


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r")),
        *(
            CLEAN.replace('"1536MiB"', size)
            for size in ('"1.5G"', '"1.5 gib"', '"1.5GB"', "1610612736", '"1610612736"')
        ),
        CLEAN.replace("[[pool]]", "[pool]").replace("[7]", "7"),
        CLEAN.replace("/tmp/x", "$PLACE"),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, monkeypatch, saved):
    monkeypatch.setenv("PLACE", "/tmp/x")
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)
    assert read(tmp_path, saved).pools[0].settings.capacity == 1536 * MiB


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("capacity", "capacty", "pool 'é': Object contains unknown field `capacty`.* kind, capacity"),
        ("address", "adress", "unknown field `adress`"),
        ('"1536MiB"', '"1,5G"', "capacity '1,5G' is not a size"),
        ('"1536MiB"', "1.5", "capacity must be a whole number of bytes"),
        ('"1536MiB"', "8GiB", "line 6.*straight quotes"),
        ("[7]", '["root"]', "allow_uid must be an integer"),
        ("allow_uid = [7]", 'metrics = "0.0.0.0:9464"', "not a loopback address"),
        ('capacity = "1536MiB"', "reserve = true", "reserve needs a capacity"),
        ('"host"', "[1]", "kind must be"),
        ("/tmp/x", "$NOT_SET_ANYWHERE", "variable that is not set"),
        ('kind = "host"', 'metrics = ":9464"', "unknown field `metrics`.*above the first"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, old, new, said):
    with pytest.raises(ValueError, match=rf"c\.toml: .*{said}"):
        read(tmp_path, CLEAN.replace(old, new))


def test_flags_override_the_file_key_by_key(tmp_path):
    found = read(tmp_path, CLEAN, address="/tmp/y", pools=["name=é,capacity=1M", "name=b"], uids=[8])
    assert (found.address.path, found.guests.uids) == ("/tmp/y", {8})
    assert [(p.settings.name, p.settings.kind, p.settings.capacity) for p in found.pools] == [
        ("é", "host", MiB),
        ("b", None, None),
    ]


def test_the_sample_configuration_reserves_its_pool(address):
    with serving(address, "--config", ROOT / "server" / "ipcmem.toml"):
        pool = ipcmem.connect(address).pool("staging")
        pool.empty(100)
        assert pool.trim() == 0 and pool.stats().reserved == pool.capacity == pool.empty(256 * MiB).nbytes


NAME = '[red]"odd" \\ name :smile:'


def busy(client):
    pool = client.register_pool(NAME, kind="host")
    client.store[NAME] = pool.empty(MiB)
    client.queue(NAME).put(1)
    subscription = client.topic("news").subscribe(maxsize=1, overflow="drop_oldest")
    for number in range(3):
        client.topic("news").publish(number)
    return subscription, pool.empty(2 * MiB), dumps(pool.empty(MiB))


def test_ls_shows_holders_names_depths_and_drops(own_daemon):
    held = busy(ipcmem.connect(own_daemon.address))
    found = json.loads(cli("ls", "--json", "--address", own_daemon.address).stdout)
    assert found["values"] == [{"name": NAME, "version": 1, "bytes": MiB}]
    assert [(q["name"], q["waiting"]) for q in found["queues"]] == [(NAME, 1)]
    assert [(q["maxsize"], q["waiting"], q["dropped"]) for q in found["topics"][0]["subscribers"]] == [(1, 1, 2)]
    holder = found["holders"][0]
    assert (holder["pid"], holder["bytes"], holder["pickles"]) == (os.getpid(), held[1].nbytes, 1)
    assert cli("ls", "--address", own_daemon.address).stdout.count(NAME) == 4
    pickle.loads(held[2])


def test_top_follows_changes_and_ends_on_ctrl_c(own_daemon):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "ipcmem", "top", "--interval", "0.1", "--address", own_daemon.address]
    seen = bytearray()

    def shows(text):
        while select.select([screen], [], [], 0)[0]:
            seen.extend(os.read(screen, 65536))
        return text in seen

    with subprocess.Popen(command, stdout=terminal, env={**os.environ, "TERM": "xterm"}) as top:
        try:
            wait_until(lambda: shows(b"0 client(s)"))
            ipcmem.connect(own_daemon.address).queue("latecomer")
            wait_until(lambda: shows(b"latecomer"))
            top.send_signal(signal.SIGINT)
            wait_until(lambda: shows(b"") and top.poll() == 0)
        finally:
            top.kill()
            os.close(screen)
            os.close(terminal)


def test_metrics_and_the_log_say_what_a_death_gave_back(serve, address, children):
    pytest.importorskip("prometheus_client")
    port = free_port()
    daemon = serve(address, "--metrics", f"127.0.0.1:{port}")
    held = busy(client := ipcmem.connect(address))
    worker, pipe = children.talk(hold, client.pool("host"))
    receive(pipe)
    kill(worker)
    while "came back" not in (line := daemon.stderr.readline()):
        assert line
    assert f"pid {worker.pid} (" in line and "1 MiB came back" in line
    samples = {(name, *dict(sorted(labels)).values()): value for (name, labels), value in scrape(port).items()}
    assert samples["ipcmem_pool_used_bytes", "host", NAME] == 2 * held[1].nbytes
    assert samples["ipcmem_items_dropped", "news", "topic"] == 2 and samples["ipcmem_reaped_bytes_total",] == MiB
    pickle.loads(held[2])


def test_doctor_passes_without_a_gpu_and_fails_on_a_missing_daemon(address):
    env = {"CUDA_VISIBLE_DEVICES": ""}
    report = cli("doctor", env=env).stdout
    assert "ok   host/memfd" in report and "note driver" in report
    done = cli("doctor", "--address", address, env=env, check=False)
    assert done.returncode == 1 and "FAIL daemon" in done.stdout and "ipcmem serve" in done.stdout


@pytest.mark.gpu
def test_doctor_shares_a_buffer_of_every_backing():
    assert cli("doctor").stdout.count("every byte was right") == 5
