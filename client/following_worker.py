"""A trainer publishes its weights, and a worker with a captured CUDA graph follows them in place. Needs torch.

python client/following_worker.py [--device cpu]

The worker captures its graph once, and never loads a model again. On the CPU it calls the module instead.
"""

import argparse
import multiprocessing

import torch
from torch import nn

import ipcmem
from ipcmem.torch import Mirror, share_module

VERSIONS, STEPS_BETWEEN = 10, 5
PROBE = torch.linspace(-1, 1, 4 * 64).reshape(4, 64)


def captured(module, inputs):
    if not inputs.is_cuda:
        return lambda: module(inputs)
    module(inputs)  # so that its libraries are set up
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = module(inputs)
    return lambda: graph.replay() or outputs


@torch.no_grad()
def work(client, answers, device):
    mirror, inputs = Mirror(client, "policy", device=device, timeout=None), PROBE.to(device)
    infer = captured(mirror.module.eval(), inputs)
    for _ in range(VERSIONS):
        answers.put((mirror.version, infer()))
        mirror.refresh(timeout=None)  # a server would call refresh() between requests, which does not wait


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    context = multiprocessing.get_context("fork" if device == "cpu" else "spawn")

    with ipcmem.Daemon() as daemon:
        client = ipcmem.connect(daemon.address)
        answers = client.queue()
        (worker := context.Process(target=work, args=(client, answers, device))).start()
        model = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)).to(device)
        optimizer, equal, distinct = torch.optim.SGD(model.parameters(), lr=0.1), 0, set()
        for _ in range(VERSIONS):
            for _ in range(STEPS_BETWEEN):
                batch = torch.rand(32, 64, device=device)
                optimizer.zero_grad()
                nn.functional.mse_loss(model(batch), batch.flip(1)).backward()
                optimizer.step()
            published = share_module(client, "policy", model)  # a snapshot: training may go on at once
            version, outputs = answers.get(timeout=120)
            equal += version == published and torch.allclose(outputs, model(PROBE.to(device)), atol=1e-6)
            distinct.add(outputs.sum().item())
        share_module(client, "policy", model)
        worker.join()
        print(f"{equal} of {VERSIONS} answers equal the trainer's, from {len(distinct)} different models")


if __name__ == "__main__":
    main()
