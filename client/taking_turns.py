"""Three models take turns on a GPU that holds only one at a time. Needs torch and transformers.

python client/taking_turns.py [--device cpu] [--from-config]

Their masters lie in pinned memory. Each turn puts one mirror to sleep and wakes the next. The text encoder comes from
Hugging Face, and the other two have random weights.
"""

import argparse
import statistics
import time

import torch
import transformers
from split_network import resnet50

import ipcmem
from ipcmem.torch import Mirror, share_module

ENCODER, ROUNDS = "sentence-transformers/all-MiniLM-L6-v2", 3


def encoder(from_config):
    if from_config:  # the same architecture with random weights, for a machine with no route to the hub
        config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        return transformers.BertModel(config)
    return transformers.AutoModel.from_pretrained(ENCODER)


def answer(model, inputs, device):
    with torch.inference_mode():
        outputs = model(*(each.to(device) for each in inputs))
    return getattr(outputs, "last_hidden_state", outputs).cpu()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--from-config", action="store_true")
    arguments = parser.parse_args()
    device = arguments.device
    jobs = {
        "text encoder": (lambda: encoder(arguments.from_config), [torch.tensor([[101, 7592, 2088, 102]])]),
        "ResNet-50": (resnet50, [torch.rand(1, 3, 64, 64)]),
        "translator": (lambda: torch.nn.Transformer(256, batch_first=True), [torch.rand(1, 9, 256)] * 2),
    }

    with ipcmem.Daemon() as daemon:
        client, mirrors, expected = ipcmem.connect(daemon.address), {}, {}
        for name, (build, inputs) in jobs.items():
            model = build().eval().to(device)
            expected[name] = answer(model, inputs, device)
            share_module(client, name, model, pool="host" if device == "cpu" else "pinned")
            del model
            mirrors[name] = Mirror(client, name, device=device)  # any process could do this, with no model file
            mirrors[name].sleep()

        equal, seconds = 0, []
        for name in list(jobs) * ROUNDS:
            started = time.perf_counter()
            for other in mirrors.values():
                other.sleep()
            mirrors[name].wake()
            equal += torch.equal(answer(mirrors[name].module, jobs[name][1], device), expected[name])
            seconds.append(time.perf_counter() - started)
        print(f"{equal} of {len(seconds)} answers equal the originals'")
        print(f"a swap and an answer take {statistics.median(seconds) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
