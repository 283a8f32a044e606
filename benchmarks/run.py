"""Measures ipcmem beside its peers, and says which targets hold.

python benchmarks/run.py [NAME ...] [--json FILE] [--chart FILE]
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import platform
import sys
from pathlib import Path

import backlog
import caching
import calls
import chart
import drop_in
import gpu_hops
import memory
import models
import on_ray
import packing
import pickling
import pipelines
import queues
import release
import restarting
import scaling
import sizes
import streams
import tensors
import training
from rich.console import Console
from rich.progress import track

import ipcmem
from ipcmem.system import driver

# Each with what it needs. `daemon` is first, while nothing else of ours uses the GPU.
BENCHMARKS = {
    "daemon": (memory.daemon, []),
    "allocation": (memory.allocation, []),
    "sizes-host": (sizes.host, []),
    "sizes-device": (sizes.device, ["gpu", "torch"]),
    "pickle-host": (pickling.host, ["torch"]),
    "gpu-hops": (gpu_hops.hops, ["gpu", "torch"]),
    "pinned": (memory.pinned, ["gpu"]),
    "queue-host": (queues.host, ["iceoryx2"]),
    "batches": (pipelines.batches, []),
    "wait": (pipelines.wait, []),
    "asyncio": (pipelines.on_a_loop, []),
    "pool-map": (drop_in.pool_map, ["torch"]),
    "first-send-host": (drop_in.first_send("cpu"), ["torch"]),
    "first-send-device": (drop_in.first_send("cuda"), ["gpu", "torch"]),
    "upload": (streams.upload, ["gpu", "torch"]),
    "threads": (streams.threads, ["gpu", "torch"]),
    "two-kernels": (streams.two_kernels, ["gpu", "torch"]),
    "tensor-calls": (tensors.calls, ["gpu", "torch"]),
    "tensor-copies": (tensors.copies, ["gpu", "torch"]),
    "many": (queues.many, []),
    "crowded": (queues.crowded, []),
    "growth": (scaling.growth, []),
    "backlog": (backlog.backlog, []),
    "restart": (restarting.restart, []),
    "requests": (restarting.requests, []),
    "release-host": (release.hops("host"), ["release", "torch"]),
    "release-device": (release.hops("device"), ["release", "gpu", "torch"]),
    "release-shared": (release.shared, ["release"]),
    "new-memory": (memory.new, []),
    "mirror": (models.mirror, ["gpu", "torch"]),
    "model-file": (models.file, ["gpu", "torch", "safetensors"]),
    "checkpoint": (models.checkpoint, ["gpu", "torch"]),
    "loader-jpeg": (training.jpeg_loader, ["gpu", "torch", "PIL", "skimage"]),
    "loader": (training.loader, ["gpu", "torch"]),
    "pack-memory": (packing.memory, []),
    "pack": (packing.speed, []),
    "pack-scale": (packing.scale, []),
    "cache-hit": (caching.hit, []),
    "cache-epochs": (caching.epochs, ["torch", "PIL", "skimage"]),
    "tasks-large": (calls.large, ["joblib"]),
    "tasks-small": (calls.small, ["joblib"]),
    "executor-start": (calls.start, []),
    "service-call": (calls.service_call, []),
    "service-network": (calls.network, ["gpu", "torch"]),
    "ray-host": (on_ray.isolated("host"), ["torch", "ray", "namespace"]),
    "ray-device": (on_ray.isolated("device"), ["gpu", "torch", "ray", "namespace"]),
    "ray-nodes": (on_ray.isolated("nodes"), ["torch", "ray", "namespace"]),
    "ray-broadcast": (on_ray.isolated("broadcast"), ["torch", "ray", "namespace"]),
}


def has(need):
    if need == "namespace":
        return not on_ray.two_nodes.why_no_namespace()
    if need == "release":
        return release.VARIABLE in os.environ
    if need != "gpu":
        return importlib.util.find_spec(need) is not None
    try:
        return bool(driver.uuid_of(0))
    except ipcmem.CudaUnavailable:
        return False


def figure(value, unit):
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def line(row):
    target = f">= {row.at_least}" if row.at_least else f"<= {row.at_most}" if row.at_most else ""
    verdict = target + ("" if row.met else " MISSED")
    cells = (
        row.path,
        figure(row.ours, row.unit),
        f"{row.peer}: {figure(row.theirs, row.unit)}",
        f"{row.ratio:.2f}",
    )
    return f"| {' | '.join(cells)} | {verdict} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows there")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the hops there; needs matplotlib")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    print(f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, GPU: {has('gpu')}\n")
    print("| path | ipcmem | peer | ratio | target |\n|---|---|---|---|---|", flush=True)
    rows, failed = [], False
    console = Console(stderr=True)
    names = arguments.names or list(BENCHMARKS)
    # No refresh thread: it would compete with what is being measured.
    for name in track(names, "measuring", auto_refresh=False, console=console, disable=not console.is_terminal):
        benchmark, needs = BENCHMARKS[name]
        if missing := [need for need in needs if not has(need)]:
            why = on_ray.two_nodes.why_no_namespace() if "namespace" in missing else f"needs {', '.join(missing)}"
            console.print(f"skipped {name}: {why}", markup=False)
            continue
        try:
            with ipcmem.Daemon() as daemon:
                for row in benchmark(ipcmem.connect(daemon.address)):
                    rows.append(row)
                    print(line(row), flush=True)
        except Exception:
            console.print_exception()
            failed = True
    if arguments.json:
        arguments.json.write_text(json.dumps([dataclasses.asdict(row) for row in rows], indent=1) + "\n")
    if arguments.chart:
        chart.draw(rows, arguments.chart)
    return int(failed or not all(row.met for row in rows))


if __name__ == "__main__":
    sys.exit(main())
