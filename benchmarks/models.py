"""Mirrors, model files and checkpoints, for a language model of 8.1 GiB in 291 tensors.

The floor is one flat copy of as many bytes between pinned memory and the GPU.
"""

import importlib.util
import os
import statistics
import tempfile
import time
from pathlib import Path

from harness import GiB, Row, in_a_fresh_process, interleave, join_all, spawn
from tensors import milliseconds

from ipcmem.system import driver

LAYERS, WIDTH, HIDDEN, WORDS, TOKENS = 32, 3072, 9984, 32_000, 8192
ROUNDS = 5


def _model():
    """The matrices of a transformer, with random weights."""
    import torch
    from torch import nn

    def linear(inputs, outputs):
        return nn.Linear(inputs, outputs, bias=False)

    def layer():
        square, wide = [linear(WIDTH, WIDTH) for _ in range(4)], [linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)]
        return [nn.RMSNorm(WIDTH), *square, nn.RMSNorm(WIDTH), *wide, linear(WIDTH, HIDDEN)]

    with torch.device("meta"):
        layers = [nn.ModuleList(layer()) for _ in range(LAYERS)]
        model = nn.ModuleList([nn.Embedding(WORDS, WIDTH), *layers, nn.RMSNorm(WIDTH), linear(WIDTH, WORDS)])
    model.bfloat16().requires_grad_(False)
    torch.manual_seed(0)
    for weight in model.to_empty(device="cuda").parameters():
        weight.normal_(0, 0.02)
    return model


def _forward(model, tokens):
    x = model[0](tokens)
    for *line, gate in model[1:-2]:
        gate(x)
        for step in line:
            x = step(x)
    return model[-1](model[-2](x))


def _nbytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def _floors(nbytes):
    """Functions that time a flat copy up, down, and on the GPU."""
    import torch

    first, second = (torch.empty(nbytes, dtype=torch.uint8, device="cuda") for _ in range(2))
    pinned = int(driver.call("cuMemHostAlloc", nbytes, 0))
    return (
        lambda: milliseconds(lambda: driver.call("cuMemcpyAsync", first.data_ptr(), pinned, nbytes, 0)),
        lambda: milliseconds(lambda: driver.call("cuMemcpyAsync", pinned, first.data_ptr(), nbytes, 0)),
        lambda: milliseconds(lambda: second.copy_(first)),
    )


def _check(found, wanted):
    import torch

    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name].cuda(), tensor) for name, tensor in wanted.items())


def _row(took, path, ours, peer, theirs, at_most=None):
    """None if the peer is not installed."""
    if theirs in took:
        return Row(path, took[ours], peer, took[theirs], "ms", took[ours] / took[theirs], at_most=at_most)


def _saver():
    """Functions that time torch_memory_saver's pause and resume."""
    from torch_memory_saver import torch_memory_saver as saver

    saver.hook_mode = "torch"
    with saver.region(enable_cpu_backup=True):
        model = _model()
    saver.retain_cpu_backup = True
    return {"pause": lambda: model and milliseconds(saver.pause), "resume": lambda: milliseconds(saver.resume)}


def _new_mirror(client, pipe):
    import torch

    from ipcmem.torch import Mirror

    torch.ones(1, device="cuda").sum().item()
    pipe.send(None)
    pipe.recv()
    made = []
    took = milliseconds(lambda: made.append(Mirror(client, "pinned")))
    pipe.send((took, made[0].module[-1].weight.sum().item()))


def _time_mirror(client, newcomers, results):
    import torch

    from ipcmem.torch import Mirror, share_module

    model = _model()
    up, _, on_gpu = _floors(nbytes := _nbytes(model))
    for name, pool in ("pinned", "pinned"), ("device", "cuda"):
        share_module(client, name, model, pool=pool)
    torch.cuda.synchronize()
    took = {}
    for pipe in newcomers:
        pipe.recv()
    for pipe in newcomers:
        took.setdefault("floor for new", []).append(up())
        pipe.send(None)
        elapsed, total = pipe.recv()
        assert total == model[-1].weight.sum().item()
        took.setdefault("new", []).append(elapsed)
        time.sleep(2)  # while it ends
    took = {name: statistics.median(figures) for name, figures in took.items()}
    mirrors, freed = {name: Mirror(client, name) for name in ("pinned", "device")}, []

    def sleep():
        before = torch.cuda.mem_get_info()[0]
        elapsed = milliseconds(mirrors["pinned"].sleep)
        freed.append((torch.cuda.mem_get_info()[0] - before) / nbytes)
        return elapsed

    def refresh(name, pool):
        model[1][1].weight.add_(1)
        share_module(client, name, model, pool=pool)
        elapsed = milliseconds(mirrors[name].refresh)
        _check(mirrors[name].module.state_dict(), model.state_dict())
        return elapsed

    peer = _saver() if importlib.util.find_spec("torch_memory_saver") else {}
    took |= interleave(
        ROUNDS,
        floor=up,
        sleep=sleep,
        wake=lambda: milliseconds(mirrors["pinned"].wake),
        pinned=lambda: refresh("pinned", "pinned"),
        flat=on_gpu,
        device=lambda: refresh("device", "cuda"),
        **peer,
    )
    results.put((took, 100 * min(freed)))
    os._exit(0)  # torch_memory_saver fails when its tensors are freed


def mirror(client):
    pipes = [spawn.Pipe() for _ in range(3)]
    newcomers = [spawn.Process(target=_new_mirror, args=(client, theirs), daemon=True) for _, theirs in pipes]
    for process in newcomers:
        process.start()
    took, freed = in_a_fresh_process(_time_mirror, client, [ours for ours, _ in pipes])
    join_all(newcomers)
    rows = [
        _row(took, "sleep", "sleep", "floor", "floor", 0.1),
        _row(took, "sleep", "sleep", "torch_memory_saver", "pause"),
        Row("the weights' memory that sleep gives back", freed, "all", 100, "%", freed / 100, at_least=0.99),
        _row(took, "wake", "wake", "floor", "floor", 1.15),
        _row(took, "wake", "wake", "torch_memory_saver", "resume"),
        _row(took, "refresh from a pinned value", "pinned", "floor", "floor", 1.15),
        _row(took, "refresh from a value on the same GPU", "device", "one flat copy there", "flat", 2),
        _row(took, "a Mirror in a new process", "new", "floor", "floor for new", 3),
    ]
    yield from filter(None, rows)


def _time_file(client, path, results):
    import safetensors.torch
    import torch

    from ipcmem.torch import load_module, share_module

    model = _model()
    state, (up, _, _) = model.state_dict(), _floors(_nbytes(model))
    safetensors.torch.save_file(state, path)

    def fresh(name):
        """So that each round has the daemon make the memory, and maps it."""
        client.store.pop(name, None)
        torch.cuda.synchronize()
        client.pool("cuda").trim()

    def ours():
        fresh("file")
        elapsed = milliseconds(lambda: client.store.put("file", safetensors.torch.load_file(path), pool="cuda"))
        _check(client.store["file"], state)
        return elapsed

    def peer(load):
        """torch's allocator keeps the memory from round to round."""
        loaded = {}
        elapsed = milliseconds(lambda: loaded.update(load()))
        _check(loaded, state)
        return elapsed

    def instant():
        import instanttensor

        with instanttensor.safe_open(path, framework="pt", device=0) as file:
            return dict(file.tensors())

    def attach():
        fresh("module")
        share_module(client, "module", model)  # maps it for writing; a reader's mapping is a separate import
        loaded = []
        elapsed = milliseconds(lambda: loaded.append(load_module(client, "module")))
        _check(loaded[0].state_dict(), state)
        return elapsed

    rivals = {"safetensors": lambda: peer(lambda: safetensors.torch.load_file(path, device="cuda:0"))}
    if importlib.util.find_spec("instanttensor"):
        rivals["instanttensor"] = lambda: peer(instant)
    took = {"first": ours()} | interleave(3, floor=up, ours=ours, attach=attach, **rivals)
    results.put(took | {"fastest": min(took[name] for name in ("ours", *rivals))})


def file(client):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:  # where instanttensor is at its best
        took = in_a_fresh_process(_time_file, client, str(Path(directory, "model.safetensors")))
    path, attach, fastest = "a warm safetensors file into cuda:0", took["attach"], took["fastest"]
    rows = [
        _row(took, path, "ours", "floor", "floor", 2),
        _row(took, path, "ours", "safetensors", "safetensors"),
        _row(took, path, "ours", "instanttensor", "instanttensor"),
        _row(took, "the same, the first time in a process", "first", "floor", "floor"),
        Row("load_module, on the GPU", attach, "the fastest loader", fastest, "ms", fastest / attach),
    ]
    yield from filter(None, rows)


def _time_checkpoint(client, results):
    import torch
    from torch.distributed.checkpoint.staging import BlockingAsyncStager

    model, side, pinned = _model(), torch.cuda.Stream(), client.pool("pinned")
    state, (_, down, _) = model.state_dict(), _floors(nbytes := _nbytes(model))
    tokens, forwards = torch.randint(WORDS, (TOKENS,), device="cuda"), []

    def save():
        side.wait_stream(torch.cuda.current_stream())
        client.store.put("checkpoint", state, pool=pinned, stream=side)

    def first():
        client.store.clear()
        while pinned.stats().reserved:
            pinned.trim()
        return milliseconds(save)

    def step():
        """As a trainer would, with the optimizer's step last."""
        started = time.perf_counter()
        save()
        _forward(model, tokens)
        torch.cuda.current_stream().synchronize()
        forwards.append((time.perf_counter() - started) * 1e3)
        torch.cuda.current_stream().wait_stream(side)
        model[1][1].weight.add_(1)

    def later():
        wanted = model[1][1].weight.clone()
        elapsed = milliseconds(step)
        _check(client.store["checkpoint"], state | {"1.1.weight": wanted})
        return elapsed

    took = interleave(3, first=first, first_floor=down)
    stager = BlockingAsyncStager(cache_staged_state_dict=True)  # the part of async_save that holds training up
    took["first stage"] = milliseconds(lambda: stager.stage(state))
    took |= interleave(
        ROUNDS,
        floor=down,
        later=later,
        alone=lambda: milliseconds(lambda: _forward(model, tokens)),
        stage=lambda: milliseconds(lambda: stager.stage(state)),
    )
    for _ in range(4):  # each while the one before is still on its way
        save()
    torch.cuda.synchronize()
    results.put((took | {"forward": statistics.median(forwards[1:])}, pinned.stats().reserved / GiB, nbytes / GiB))


def checkpoint(client):
    took, reserved, state = in_a_fresh_process(_time_checkpoint, client)
    yield _row(took, "the first checkpoint", "first", "floor", "first_floor", 10)
    yield _row(took, "the first checkpoint", "first", "async_save's first staging", "first stage")
    yield _row(took, "a later checkpoint, beside a forward pass", "later", "floor", "floor", 1.1)
    yield _row(took, "a later checkpoint, beside a forward pass", "later", "async_save's staging", "stage")
    yield _row(took, "the call of put and that forward pass", "forward", "the pass alone", "alone")
    yield Row("memory for repeated checkpoints", reserved, "the state", state, "GiB", reserved / state, at_most=2.05)
