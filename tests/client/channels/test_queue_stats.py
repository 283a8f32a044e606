"""Which stage is stuck: `stats()`, `ipcmem ls` and the metrics. And `ipcmem rm`."""

import json
import multiprocessing
import os
import time

import pytest

import ipcmem
from tests.support import MiB, cli, free_port, kill, linger, scrape, wait_until

ODD = '[red]"odd" \\ name'


def stall(q):
    with q.claim_batch(2):
        linger()


def get_stuck(serve, address, children):
    """A camera waits to put, a model has stalled on a batch, and a writer waits to get."""
    pytest.importorskip("prometheus_client")
    serve(address, "--metrics", f"127.0.0.1:{(port := free_port())}")
    client = ipcmem.connect(address)
    frames, results, stages = client.queue(ODD, maxsize=3), client.queue(), {}
    for _ in range(3):
        frames.put(client.pool("host").empty(MiB))
    for name, work in ("model", lambda: stall(frames)), ("camera", lambda: frames.put(0)), ("writer", results.get):
        children.started.append(stages.setdefault(name, multiprocessing.get_context("fork").Process(None, work, name)))
        stages[name].start()
    wait_until(lambda: len((s := frames.stats()).claims) == 2 and s.waiting_to_put and results.stats().waiting_to_get)
    wait_until(lambda: frames.stats().claims[0].name.endswith(" model"))
    return client, frames, results, stages, port


def test_stats_ls_and_the_metrics_point_at_the_stalled_stage(serve, address, children):
    client, frames, results, stages, port = get_stuck(serve, address, children)
    subscription = client.topic("news").subscribe()
    client.topic("news").publish(1)
    time.sleep(0.05)

    stats = wait_until(lambda: (found := frames.stats()).waiting_to_put and found)
    assert (stats.items, stats.puts, stats.gets, stats.waiting_to_get) == (1, 3, 0, []) and MiB < stats.nbytes < 2 * MiB
    assert [claim.pid for claim in stats.claims] == [stages["model"].pid] * 2
    assert 0.04 < stats.claims[0].age <= stats.oldest_age + 0.01 < 100
    assert [(who.pid, who.name.split()[-1]) for who in stats.waiting_to_put] == [(stages["camera"].pid, "camera")]

    def shown():
        lines = [" ".join(line.split()) for line in cli("ls", "--address", client.address).stdout.splitlines()]
        wanted = [(ODD, "model has claimed 2 for"), (ODD, "camera waits to put"), ("(nameless", "writer waits to get")]
        wanted += [("news (", f"{os.getpid()}"), (ODD, "queue 1/3 1 MiB")]
        return all(any(line.startswith(start) and part in line for line in lines) for start, part in wanted)

    wait_until(shown)  # a waiter is away for a moment between two naps
    found = json.loads(cli("status", "--json", "--address", client.address).stdout)
    assert found["topics"][0]["subscribers"][0]["puts"] == subscription.stats().puts == 1

    camera = ("process", stats.waiting_to_put[0].name), ("pid", str(stages["camera"].pid)), ("to", "put")
    labels = ("type", "queue"), ("name", ODD), ("id", "")
    samples = wait_until(lambda: ("ipcmem_queue_waiting", frozenset([*labels, *camera])) in (s := scrape(port)) and s)
    assert samples["ipcmem_queue_puts_total", frozenset(labels)] == 3
    assert samples["ipcmem_queue_bytes", frozenset(labels)] == stats.nbytes
    ages = [(dict(labels)["pid"], age > 0.04) for (name, labels), age in samples.items() if "claim_age" in name]
    assert ages == [(str(stages["model"].pid), True)]
    assert sorted(dict(labels)["type"] for name, labels in samples if name == "ipcmem_queue_items") == [
        *("queue", "queue", "subscription")
    ]

    for stage in ("camera", "model", "writer"):
        kill(stages[stage])
    wait_until(lambda: not frames.stats().claims and not results.stats().waiting_to_get)
    assert (frames.stats().items, frames.stats().redeliveries, frames.stats().waiting_to_put) == (3, 2, [])


def test_rm_deletes_a_queue_a_topic_or_a_value(client, host):
    def rm(*arguments):
        done = cli("rm", *arguments, "--address", client.address, check=False)
        return done.returncode, done.stdout + done.stderr

    jobs, subscription = client.queue(ODD), client.topic("both").subscribe()
    jobs.put(host.empty(MiB))
    client.store["both"] = host.empty(MiB)
    assert rm(ODD) == (0, f'deleted the queue "{ODD}"\n')
    assert rm("both") == (2, 'ipcmem: "both" is a topic and a value: say which with --type\n')
    assert rm("both", "--type", "pool")[0] == 2
    assert rm("BOTH") == (
        1,
        'ipcmem: no queue, topic, service, cache or value is called "BOTH": did you mean "both"?\n',
    )
    assert rm("both", "--type", "Topic")[0] == rm("both")[0] == 0
    for reader in (jobs, subscription):
        with pytest.raises(ipcmem.ShutDown):
            reader.get()
    assert host.stats().used == 0 and not client.store
