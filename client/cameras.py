"""Several cameras, one batching model stage and a writer. It survives a poison frame and a killed model.

python client/cameras.py
python client/cameras.py --stall 60     # the model hangs for a minute: see what `ipcmem top` shows
"""

import argparse
import contextlib
import multiprocessing
import queue
import time

import numpy as np

import ipcmem

CAMERAS, FRAMES, SHAPE = 3, 60, (360, 640, 3)
POISON = (1, 10)  # a camera and a frame's number
KILL_AFTER = 60  # results


def camera(client, index):
    """A live source would ask for overflow="drop_oldest" in place of being held back."""
    pool, frames = client.pool("host"), client.queue("frames")
    for number in range(FRAMES):
        image = pool.empty((7,) if (index, number) == POISON else SHAPE).numpy()
        image[:] = index * FRAMES + number
        frames.put({"camera": index, "number": number, "image": image})
        time.sleep(0.005)


def model(client, stall):
    frames, results = client.queue("frames"), client.queue("results")
    while True:
        try:
            # If the block raises or this process dies, the frames come again one at a time.
            with frames.claim_batch(8, linger=0.01, writable=False) as batch:
                time.sleep(stall)
                stall = 0
                brightness = np.stack([frame["image"] for frame in batch]).mean(axis=(1, 2, 3))
                for frame, value in zip(batch, brightness, strict=True):
                    results.put((frame["camera"], frame["number"], value))
        except ValueError:
            continue
        except ipcmem.ShutDown:
            return


def writer(client, halfway):
    results, rejected = inputs = [client.queue("results"), client.queue("rejected")]
    written = {}  # a frame whose claim was cut short may come twice
    while inputs:
        for ready in ipcmem.wait(inputs):
            try:
                with contextlib.suppress(queue.Empty):
                    item = ready.get_nowait()
                    if ready is rejected:
                        print(f"camera {item['camera']}'s frame {item['number']} was rejected")
                    else:
                        written[item[:2]] = item[2]
            except ipcmem.ShutDown:
                inputs.remove(ready)
            if len(written) == KILL_AFTER and ready is results:
                halfway.set()
    right = sum(value == index * FRAMES + number for (index, number), value in written.items())
    print(f"{right} of {CAMERAS * FRAMES - 1} good frames right")


def start(name, target, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments, name=name, daemon=True)
    process.start()
    return process


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stall", type=float, default=0, metavar="SECONDS")
    stall = parser.parse_args().stall
    with ipcmem.Daemon() as daemon:
        client, halfway = ipcmem.connect(daemon.address), multiprocessing.get_context("spawn").Event()
        print(f"to watch: ipcmem top --address {daemon.address}", flush=True)
        frames = client.queue("frames", maxsize=16, dead_letter="rejected")
        cameras = [start(f"camera-{index}", camera, client, index) for index in range(CAMERAS)]
        stage, sink = start("model", model, client, stall), start("writer", writer, client, halfway)
        halfway.wait()
        stage.kill()
        stage = start("model", model, client, 0)
        for process in cameras:
            process.join()
        frames.shutdown()
        stage.join()
        client.queue("results").shutdown()
        client.queue("rejected").shutdown()
        sink.join()
        print(f"1 model killed, {frames.stats().dropped} frame given up")


if __name__ == "__main__":
    main()
