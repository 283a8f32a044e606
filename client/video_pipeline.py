"""Decoders, a GPU stage and a recorder, with a supervisor that restarts whichever is killed. Needs OpenCV.

python client/video_pipeline.py [VIDEO] [--kills N] [--seed N]

Every stage claims its input, so what a killed stage was working on is done again. That makes delivery
at-least-once, and the recorder keeps the first result for each frame. With no GPU it all runs on host memory.
"""

import argparse
import contextlib
import multiprocessing
import queue
import random
import signal
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

import ipcmem

CHUNK = 10  # frames per decoding job


def open_queues(address):
    client = ipcmem.connect(address)
    # Here a death says nothing against the item, so allow many deliveries.
    return client, *(client.queue(name, maxsize=32, max_deliveries=1000) for name in ("jobs", "frames", "results"))


def decode(address, on_gpu, video, _log):
    client, jobs, frames, _ = open_queues(address)
    pool, capture = client.pool("pinned" if on_gpu else "host"), cv2.VideoCapture(str(video))
    shape = int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT)), int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), 3
    while True:
        with jobs.claim() as numbers:
            capture.set(cv2.CAP_PROP_POS_FRAMES, numbers.start)
            for number in numbers:
                frame = pool.empty(shape, timeout=None)
                pixels = frame.numpy()
                found, decoded = capture.read(pixels)  # straight into shared memory
                assert found and decoded is pixels
                frames.put({"number": number, "pixels": frame})


def measure(address, on_gpu, _video, _log):
    client, _, frames, results = open_queues(address)
    pool = client.pool("cuda:0" if on_gpu else "host")
    while True:
        with frames.claim() as frame:
            totals = pool.empty(3, "int64", timeout=None)
            if on_gpu:
                totals.torch().copy_(frame["pixels"].torch().cuda(non_blocking=True).sum((0, 1)))
            else:
                frame["pixels"].numpy().sum((0, 1), out=totals.numpy())
            results.put((frame["number"], totals))


def record(address, _on_gpu, _video, log):
    *_, results = open_queues(address)
    with open(log, "a", buffering=1) as file:
        while True:
            # An incomplete result comes from a stage that died with its claim still open, so another follows.
            with results.claim() as (number, totals), contextlib.suppress(ipcmem.IncompleteBuffer):
                file.write(f"{number} {totals.copy_to_host().tolist()}\n")
                time.sleep(0.004)  # a recorder is slow, so the queues fill and kills meet frames in flight


def make_video(path, frames=400):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 30, (640, 360))
    for number in range(frames):
        image = np.full((360, 640, 3), number % 200, "uint8")
        writer.write(cv2.putText(image, str(number), (number, 200), cv2.FONT_HERSHEY_SIMPLEX, 3, (0, 0, 255), 5))
    writer.release()
    return path


def decode_alone(video):
    capture, totals = cv2.VideoCapture(str(video)), []
    while (frame := capture.read()[1]) is not None:
        totals.append(str(frame.sum((0, 1)).tolist()))
    return totals


def recorded(log):
    return [(int(line.partition(" ")[0]), line.partition(" ")[2]) for line in log.read_text().split("\n")[:-1]]


def supervise(address, on_gpu, video, log, count, kills, chance):
    context = multiprocessing.get_context("spawn")

    def start(stage):
        process = context.Process(target=stage, args=(address, on_gpu, video, log), daemon=True)
        process.start()
        return process

    _, jobs, *_ = open_queues(address)
    waiting = [range(first, min(first + CHUNK, count)) for first in range(0, count, CHUNK)]
    stages = [decode, decode, measure, record]
    processes = [start(stage) for stage in stages]
    kill_at = sorted(chance.randrange(1, count) for _ in range(kills))
    while (done := len(dict(recorded(log)))) < count or kill_at:
        with contextlib.suppress(queue.Full):
            while waiting:
                jobs.put_nowait(waiting[0])
                del waiting[0]
        if kill_at and done >= kill_at[0]:
            del kill_at[0]
            victim = chance.choice(processes)
            victim.kill()
            victim.join()
        for slot, process in enumerate(processes):
            if process.exitcode is not None:
                if process.exitcode != -signal.SIGKILL:
                    raise RuntimeError(f"the {stages[slot].__name__} stage failed by itself")
                processes[slot] = start(stages[slot])
        time.sleep(0.01)
    for process in processes:
        process.kill()
        process.join()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("video", nargs="?", type=Path, help="default: a generated Motion JPEG file")
    parser.add_argument("--kills", type=int, default=8)
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_args()
    with ipcmem.Daemon() as daemon, tempfile.TemporaryDirectory() as directory:
        video, log = arguments.video or make_video(Path(directory, "video.avi")), Path(directory, "log")
        expected = decode_alone(video)
        if len(expected) < 2:
            parser.error(f"cannot read frames from {video}")
        log.touch()
        client, *queues = open_queues(daemon.address)
        try:
            on_gpu = bool(client.pool("cuda:0"))
        except ipcmem.CudaUnavailable:
            on_gpu = False
        supervise(daemon.address, on_gpu, video, log, len(expected), arguments.kills, random.Random(arguments.seed))
        lines = recorded(log)
        right = {number for number, _ in lines} - {number for number, totals in lines if totals != expected[number]}
        for q in queues:
            q.delete()
        print(f"{len(right)} of {len(expected)} frames right, on {'the GPU' if on_gpu else 'the host'}")
        print(f"{arguments.kills} kills, {len(lines) - len(dict(lines))} frames done twice")
        print(f"{sum(pool.stats().used for pool in client.pools())} bytes still in use")


if __name__ == "__main__":
    main()
