"""A trainer is killed at random and resumes from a checkpoint in memory. Needs torch and safetensors.

python client/resuming_trainer.py [--device cpu] [--seed N]

It saves before every step, and its losses are those of a run that was never killed. Meanwhile another process writes
the checkpoints to files, as many as it can keep up with.
"""

import argparse
import copy
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import ipcmem

STEPS, KILLS = 60, 4


def train(client, name, losses, device):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Dropout(), nn.Linear(512, 64)).to(device)
    optimizer, batches = torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(1)
    side = None if device == "cpu" else torch.cuda.Stream(device)
    generators = [
        batches,
        torch.default_generator,
        *([torch.cuda.default_generators[side.device_index]] if side else []),
    ]

    start = 0
    if saved := copy.deepcopy(client.store.get(name)):  # the optimizer would keep, and write to, read-only tensors
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        for generator, state in zip(generators, saved["generators"], strict=True):
            generator.set_state(state)
        start = saved["step"]

    for step in range(start, STEPS + 1):
        state = {
            "step": step,
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "generators": [generator.get_state() for generator in generators],
        }
        if side:
            side.wait_stream(torch.cuda.current_stream(device))  # the copy follows the last step,
        client.store.put(name, state, pool="pinned" if side else "host", stream=side)
        batch = torch.rand(32, 64, generator=batches).to(device)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch.flip(1))  # runs beside these, which write no state,
        loss.backward()
        if side:
            torch.cuda.current_stream(device).wait_stream(side)  # and ends before the next step writes some
        optimizer.step()
        losses.put((step, loss.item()))


def flattened(value, prefix=""):
    """Its tensors, by their paths."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {path: each for key, item in items for path, each in flattened(item, f"{prefix}/{key}").items()}
    return {prefix: value} if isinstance(value, torch.Tensor) else {}


def write_files(client, name, directory):
    for _, saved in client.store.watch(name):
        unfinished = directory / "unfinished"
        safetensors.torch.save_file(flattened(saved), unfinished)
        unfinished.replace(directory / f"step-{saved['step']:04}.safetensors")
        if saved["step"] == STEPS:
            return
        del saved  # or its memory would stay while the next is awaited


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_args()
    context, chance = multiprocessing.get_context("forkserver"), random.Random(arguments.seed)
    context.set_forkserver_preload(["torch._dynamo", "ipcmem.client"])  # which torch's optimizers import

    with ipcmem.Daemon() as daemon, tempfile.TemporaryDirectory() as directory:
        client = ipcmem.connect(daemon.address)

        def start(target, *arguments):
            (process := context.Process(target=target, args=(client, *arguments), daemon=True)).start()
            return process

        def run(name, until, pause=None):
            """The losses of one trainer, which is killed a pause after that step. It may be further by then."""
            losses, found = client.queue(maxsize=1), []
            trainer = start(train, name, losses, arguments.device)
            while not found or found[-1][0] < until:
                found.append(losses.get(timeout=120))
            if pause is not None:
                time.sleep(pause)
                trainer.kill()
            trainer.join()
            return found + [losses.get() for _ in range(losses.qsize())]

        expected = dict(run("undisturbed", STEPS))
        writer, found = start(write_files, "checkpoint", Path(directory)), []
        for step in sorted(chance.sample(range(2, STEPS - 5, 5), KILLS)):
            found += run("checkpoint", step, chance.uniform(0, 0.005))
        found += run("checkpoint", STEPS)
        writer.join()

        equal = dict(found).keys() - {step for step, loss in found if loss != expected[step]}
        print(f"{len(equal)} of {len(expected)} losses equal the undisturbed run's, after {KILLS} kills")
        print(f"{len(found) - len(expected)} steps were repeated")
        files, wanted = sorted(Path(directory).iterdir()), flattened(client.store["undisturbed"])
        last = safetensors.torch.load_file(files[-1])
        is_equal = last.keys() == wanted.keys() and all(torch.equal(last[key], wanted[key]) for key in wanted)
        print(f"{len(files)} files; the last has the undisturbed run's state: {is_equal}")


if __name__ == "__main__":
    main()
