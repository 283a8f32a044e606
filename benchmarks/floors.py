"""What a GPU hop costs with no ownership and no safety."""

import payloads
from harness import Way, spawn

from ipcmem.backing import memfd
from ipcmem.settings.sizes import KiB
from ipcmem.system import driver


class Bare(payloads.OnDevice, Way):
    """Tensors that are mapped once and never change hands; a bare fence, and a counter that the receiver polls."""

    def __init__(self, client):
        self.rings = client.pool("cuda:0").zeros((2, 2 * self.in_flight, 4), "int64")
        self.counters = client.pool("host").zeros((2, 4 * KiB), "uint64")

    def open(self, side):
        super().open(side)
        self.outgoing, self.incoming = (list(self.rings.torch()[n]) for n in (side, 1 - side))
        self.cu, self.context = driver.api(), driver.primary_context(0)
        self.stream = self.cu.CUstream(driver.new_stream(0))
        self.event = driver.call("cuEventCreate", self.cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        page = -(-self.counters[side].ptr // 4096) * 4096
        self.address = self.cu.CUdeviceptr(memfd.pin(page, 4096, 0))
        theirs = self.counters[1 - side]
        self.their_counter = memoryview(theirs[-theirs.ptr % 4096 // 8 :])
        self.sent = self.received = 0

    def make(self, number):
        self.write(self.outgoing[self.sent % len(self.outgoing)], number)

    def put(self, _):
        self.sent += 1
        self.cu.cuCtxRecordEvent(self.context, self.event)
        self.cu.cuStreamWaitEvent(self.stream, self.event, 0)
        self.cu.cuStreamWriteValue64(self.stream, self.address, self.sent, 0)

    def get(self):
        self.received += 1
        while self.their_counter[0] < self.received:
            pass
        return self.incoming[(self.received - 1) % len(self.incoming)]

    check = payloads.OnDevice.read
    streams = False  # nothing would keep a slot from being written again while it is read


class Announced(Bare):
    """The same, and the receiver hears of each tensor through a multiprocessing.Queue."""

    def __init__(self, client):
        super().__init__(client)
        self.queues = spawn.Queue(), spawn.Queue()

    def open(self, side):
        super().open(side)
        self.tell, self.hear = self.queues[side].put, self.queues[1 - side].get

    def put(self, message):
        super().put(message)
        self.tell(bytes(100))

    def get(self):
        self.hear()
        return super().get()
