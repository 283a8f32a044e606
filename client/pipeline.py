"""Buffers through multiprocessing: a producer that exits early, and a consumer that starts late.

python client/pipeline.py
"""

import multiprocessing

import ipcmem


def produce(pool, frames):
    for number in range(10):
        frame = pool.empty((1080, 1920, 3), "uint8")
        frame.numpy()[:] = number
        frames.put(frame)  # a ticket of about 100 bytes travels, not the 6 MB
    frames.put(None)


def consume(frames):
    print("sum of all first pixels:", sum(int(frame.numpy()[0, 0, 0]) for frame in iter(frames.get, None)))


def main():
    context = multiprocessing.get_context("spawn")
    with ipcmem.Daemon() as daemon:
        pool, frames = ipcmem.connect(daemon.address).pool("host"), context.Queue()
        for stage, arguments in ((produce, (pool, frames)), (consume, (frames,))):
            process = context.Process(target=stage, args=arguments)
            process.start()
            process.join()
        print("bytes still in use:", pool.stats().used)


if __name__ == "__main__":
    main()
