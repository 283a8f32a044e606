"""A trainer updates the weights of inference actors on every node of a Ray cluster.

python client/ray_weights.py                              # on a cluster that is running
python client/two_nodes.py python client/ray_weights.py   # on two nodes of this machine

Weights go by `broadcast`, so each node has one copy, however many actors use it. Batches go by the transport.
"""

import argparse
import time

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import ipcmem
import ipcmem.ray
import ipcmem.torch

WIDTH = 1024

ipcmem.ray.register()


@ray.remote
class Trainer:
    def __init__(self, device):
        layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH)]
        self.model, self.device = torch.nn.Sequential(*layers).to(device), device
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=10)

    def step(self):
        """Teaches the model to return its input, and publishes it. Training can go on at once: that took a copy."""
        batch = torch.randn(64, WIDTH, device=self.device)
        self.optimizer.zero_grad()
        torch.nn.functional.mse_loss(self.model(batch), batch).backward()
        self.optimizer.step()
        started = time.perf_counter()
        return ipcmem.ray.broadcast("policy", self.model), time.perf_counter() - started

    @ray.method(tensor_transport="ipcmem")
    def exam(self):
        questions = torch.randn(64, WIDTH, device=self.device)
        with torch.no_grad():
            return questions, self.model(questions)

    def size(self):
        return sum(parameter.nbytes for parameter in self.model.parameters())


@ray.remote(enable_tensor_transport=True)  # which an actor needs in order to receive
class Inference:
    def refresh(self):
        """The model's weights are the store's, so this copies nothing, and lets go of the last version."""
        self.model = ipcmem.torch.load_module(ipcmem.connect(), "policy")

    def answer(self, exam):
        questions, expected = exam
        with torch.no_grad():
            return torch.allclose(self.model(questions), expected, atol=1e-4)

    def pool_bytes(self):
        return ipcmem.buffer_of(self.model[0].weight).pool.stats().used


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs one GPU on each node")
    parser.add_argument("--workers", type=int, default=2, help="on each node")
    parser.add_argument("--updates", type=int, default=20)
    options = parser.parse_args()
    if min(options.workers, options.updates) < 1:
        parser.error("--workers and --updates must be at least 1")
    ray.init(address="auto", logging_level="warning")
    gpus = 1 / (options.workers + 2) if options.device == "cuda" else 0
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU", 0) >= gpus]
    if not nodes:
        parser.error("no node has a GPU")

    def on(node, actor):
        where = NodeAffinitySchedulingStrategy(node, soft=False)
        return actor.options(num_cpus=0, num_gpus=gpus, scheduling_strategy=where)

    trainer = on(nodes[0], Trainer).remote(options.device)
    workers = [on(node, Inference).remote() for node in nodes for _ in range(options.workers)]
    answers, seconds = [], []
    for _ in range(options.updates):
        version, took = ray.get(trainer.step.remote())
        ray.get([worker.refresh.remote() for worker in workers])
        exam = trainer.exam.remote()
        answers += ray.get([worker.answer.remote(exam) for worker in workers])
        seconds.append(took)
    size = ray.get(trainer.size.remote())
    print(f"version {version} is on every node; {size / 2**20:.0f} MiB took {sorted(seconds)[len(seconds) // 2]:.3f} s")
    team = f"{len(workers)} workers on {len(nodes)} nodes"
    print(f"{sum(answers)} of {len(answers)} answers equal the trainer's, from {team}")
    for used in ray.get([worker.pool_bytes.remote() for worker in workers[:: options.workers]]):
        print(f"{used / size:.0f} copy of the weights in a node's pool")
    ipcmem.ray.broadcast("policy", None)  # stored values outlast the program
    return 0 if all(answers) else 1


if __name__ == "__main__":
    raise SystemExit(main())
