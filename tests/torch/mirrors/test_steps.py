"""Sleeping, waking and refreshing, also under training, autocast and compiled code."""

import threading

import pytest

from tests.torch.mirrors.model import TOKENS, Model, addresses, agrees, nn, on_meta, torch

# isort: split
from ipcmem.torch import Mirror

gpu = pytest.mark.gpu


ROUTES = [("host", "cpu")] + [
    pytest.param(*route, marks=gpu)
    for route in [("cuda:0", "cpu"), *((pool, "cuda") for pool in ("host", "pinned", "cuda:0"))]
]


@pytest.mark.parametrize(("pool", "device"), ROUTES)
def test_it_sleeps_wakes_and_follows_at_the_same_addresses(client, publish, pool, device):
    first = publish(pool=pool)
    mirror = Mirror(client, "model", on_meta(), device=device)
    module, places, version = mirror.module, addresses(mirror.module), mirror.version
    assert agrees(mirror, first, device) and not mirror.asleep and not mirror.refresh()
    assert module.head.weight is module.embed.weight and isinstance(module.head.weight, nn.Parameter)

    with torch.no_grad():
        module.head.bias += 1
        module.scale += 1
    assert not agrees(mirror, first, device)
    second = publish(pool=pool)
    mirror.sleep()
    mirror.sleep()
    assert mirror.asleep and "asleep" in repr(mirror)
    mirror.wake()
    mirror.wake()
    assert agrees(mirror, first, device) and mirror.version == version and not mirror.asleep

    assert mirror.refresh() and agrees(mirror, second, device) and mirror.version == version + 1
    mirror.sleep()
    third = publish(pool=pool)
    assert mirror.refresh() and mirror.asleep and mirror.version == version + 2
    del client.store["model"]
    mirror.wake()
    assert agrees(mirror, third, device) and not mirror.refresh()
    assert mirror.module is module and addresses(module) == places and module.head.weight is module.embed.weight


def test_it_holds_one_version_and_its_module_outlives_it(client, host, publish):
    publish()
    mirror, one = Mirror(client, "model", on_meta(), device="cpu"), host.stats().used
    for step in (lambda: None, mirror.sleep, mirror.wake):
        step()
        model = publish()
        assert host.stats().used == 2 * one
        assert mirror.refresh() and host.stats().used == one
    client.store.clear()
    module = mirror.module
    del mirror, step
    assert host.stats().used == 0 and agrees(None, model, module=module)


def test_it_trains_and_changes_neither_the_store_nor_another_mirror(client, publish, where):
    model = publish()
    mirror, other = (Mirror(client, "model", on_meta(), device=where) for _ in range(2))
    optimizer = torch.optim.SGD(mirror.module.train().parameters(), 0.1)
    for _ in range(2):
        mirror.module(TOKENS.to(where)).square().sum().backward()
        optimizer.step()
        mirror.module.eval()
        assert not agrees(mirror, model, where) and agrees(other, model, where)
        mirror.sleep()
        optimizer.zero_grad()
        mirror.wake()
        assert agrees(mirror, model, where)


def test_a_refresh_under_autocast_leaves_no_old_cast(client, publish, where):
    publish()
    mirror = Mirror(client, "model", on_meta(), device=where)
    model, tokens = publish().to(where), TOKENS.to(where)
    with torch.no_grad(), torch.autocast(where):
        mirror.module(tokens)
        assert mirror.refresh() and torch.equal(mirror.module(tokens), model(tokens))


def test_it_works_under_inference_mode(client, publish, where):
    publish()
    with torch.inference_mode():
        mirror = Mirror(client, "model", Model(), device=where)
        model = publish()
        assert mirror.refresh()
        mirror.sleep()
    mirror.wake()
    assert agrees(mirror, model, where)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_stays_valid_and_raises_while_asleep(client, publish, fullgraph):
    runs = []

    def backend(graph, _):
        return lambda *arguments: (runs.append(graph), graph(*arguments))[1]

    torch.compiler.reset()
    model = publish()
    mirror = Mirror(client, "model", on_meta(), device="cpu")
    compiled = torch.compile(mirror.module, backend=backend, fullgraph=fullgraph)
    assert agrees(mirror, model, module=compiled)
    mirror.sleep()
    with pytest.raises(Exception, match="Mirror is asleep"):
        compiled(TOKENS)
    mirror.wake()
    assert agrees(mirror, model, module=compiled)
    model = publish()
    assert mirror.refresh() and agrees(mirror, model, module=compiled)
    assert len(runs) == 3 and len(set(runs)) == 1


def test_refresh_waits_for_a_version_and_lets_other_threads_in(client, publish):
    publish()
    mirror, results = Mirror(client, "model", on_meta(), device="cpu"), []
    assert not mirror.refresh(timeout=0.05)
    (thread := threading.Thread(target=lambda: results.append(mirror.refresh(timeout=None)))).start()
    mirror.sleep()
    mirror.wake()
    model = publish()
    thread.join()
    assert results == [True] and agrees(mirror, model)
