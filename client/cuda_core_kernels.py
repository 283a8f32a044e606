"""cuda.core kernels on pinned and device buffers, in two processes that never synchronize. Needs a GPU.

python client/cuda_core_kernels.py
"""

import multiprocessing

import numpy as np
from cuda.core import Device, LaunchConfig, Program, ProgramOptions, launch

import ipcmem

COUNT = 1 << 20
SOURCE = """
extern "C" __global__ void scale_and_add(float *out, const float *in, float factor, float addend, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = in[i] * factor + addend;
}
"""


def stage(inbox, outbox, pool, factor, addend):
    device = Device(0)
    device.set_current()
    stream, options = device.create_stream(), ProgramOptions(arch=f"sm_{device.arch}")
    kernel = Program(SOURCE, code_type="c++", options=options).compile("cubin").get_kernel("scale_and_add")
    for source in inbox:
        result = pool.empty(source.shape, source.dtype)
        numbers = np.float32(factor), np.float32(addend), np.int32(COUNT)
        launch(
            stream, LaunchConfig(grid=COUNT // 256, block=256), kernel, result.cuda_core(), source.cuda_core(), *numbers
        )
        outbox.put(result)  # carries a fence, and `source` is not reused before the kernel has read it
    outbox.shutdown()


def main():
    context = multiprocessing.get_context("spawn")
    with ipcmem.Daemon() as daemon:
        client = ipcmem.connect(daemon.address)
        pinned, device = client.pool("pinned"), client.pool("cuda:0")
        first, second, third = (client.queue() for _ in range(3))
        stages = [
            context.Process(target=stage, args=(first, second, device, 2, 0)),
            context.Process(target=stage, args=(second, third, pinned, 1, 1)),
        ]
        for process in stages:
            process.start()
        inputs = [np.arange(COUNT, dtype="float32") + n for n in range(5)]
        for values in inputs:
            first.put(pinned.copy_from(values))
        first.shutdown()
        right = sum(np.array_equal(third.get(timeout=60).numpy(), 2 * values + 1) for values in inputs)
        for process in stages:
            process.join()
        print(f"{right} of {len(inputs)} results right: pinned -> device -> pinned")


if __name__ == "__main__":
    main()
