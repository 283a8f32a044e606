"""The work of one hop for each kind of message: allocate, write a little; then view, check, release."""


class Bytes100:
    def make(self, number):
        return bytes([number & 255]) * 100

    def check(self, message, number):
        assert message[0] == message[-1] == number & 255


class HostBuffer:
    pool = size = None

    def make(self, number):
        buffer = self.pool.empty(self.size)
        array = buffer.numpy()
        array[0] = array[-1] = number & 255
        return buffer

    def check(self, message, number):
        array = message.numpy()
        assert array[0] == array[-1] == number & 255


class TorchHostTensor:
    size = None

    def make(self, number):
        import torch

        tensor = torch.empty(self.size, dtype=torch.uint8)
        array = tensor.numpy()
        array[0] = array[-1] = number & 255
        return tensor

    def check(self, message, number):
        array = message.numpy()
        assert array[0] == array[-1] == number & 255


class OnDevice:
    """One small kernel writes and one reads. The sum of all that was read is checked as the round ends."""

    size = None
    in_flight = 16

    def open(self, side):
        import torch
        import torch.multiprocessing

        super().open(side)
        self.torch, self.total, self.expected = torch, torch.zeros(4, dtype=torch.int64, device="cuda"), 0

    def write(self, tensor, number):
        tensor[:4].fill_(number + 1)

    def read(self, tensor, number):
        self.total.add_(tensor[:4])
        self.expected += number + 1

    def settle(self):
        assert self.total.tolist() == [self.expected] * 4


class DeviceBuffer(OnDevice):
    pool = None

    def make(self, number):
        buffer = self.pool.empty(self.size // 8, "int64")
        self.write(buffer.torch(), number)
        return buffer

    def check(self, message, number):
        self.read(message.torch(), number)


class TorchDeviceTensor(OnDevice):
    def make(self, number):
        tensor = self.torch.empty(self.size // 8, dtype=self.torch.int64, device="cuda")
        self.write(tensor, number)
        return tensor

    check = OnDevice.read


class TorchDeviceDict(TorchDeviceTensor):
    """200 tensors, of which the first and the last are written and read."""

    streams = False
    names = tuple(f"layer{number}" for number in range(200))

    def make(self, number):
        empty, int64, count = self.torch.empty, self.torch.int64, self.size // 8
        tensors = {name: empty(count, dtype=int64, device="cuda") for name in self.names}
        for name in (self.names[0], self.names[-1]):
            self.write(tensors[name], number)
        return tensors

    def check(self, message, number):
        for name in (self.names[0], self.names[-1]):
            self.read(message[name], number)


def sized(way, size, pool=None):
    way.size, way.pool = size, pool
    return way
