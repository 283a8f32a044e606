"""Callers and servers."""

import concurrent.futures
import threading

import ipcmem
from tests.crashes.cases.base import Case, seed_of
from tests.support import PATIENCE, wait_until


class Reply(Case):
    """The victim serves, and the survivor calls and takes over."""

    batch, deliveries, seeds = None, 2, [1]

    def set_up(self):
        self.service = self.client.service(maxsize=4, max_deliveries=self.deliveries)
        self.futures = [self.service.submit(self.item(seed)) for seed in self.seeds]
        self.service.shutdown()

    def answer(self, request):
        return list(map(self.answer, request)) if type(request) is list else self.item(seed_of(request) + 10)

    def act(self, say):
        self.service.serve(self.answer, batch=self.batch)

    def meanwhile(self):
        self.server = threading.Thread(target=self.act, args=(None,))
        self.server.start()

    def check(self, said, killed):
        assert not concurrent.futures.wait(self.futures, PATIENCE).not_done, "a call has no outcome"
        for seed, future in zip(self.seeds, self.futures, strict=True):
            if not (killed and self.deliveries == 1 and isinstance(future.exception(), ipcmem.WorkerDied)):
                assert seed_of(future.result()) == seed + 10
        self.server.join()


class LastReply(Reply):
    deliveries = 1


class Call(Case):
    """The victim makes one call that is answered and one that it cancels, beside the survivor's."""

    def set_up(self):
        self.service, self.unserved = self.client.service(maxsize=2), self.client.service(maxsize=2)
        self.ours = self.unserved.submit(self.item(9))
        self.server = threading.Thread(target=self.service.serve, args=(lambda item: self.item(seed_of(item) + 10),))
        self.server.start()

    def act(self, say):
        assert self.unserved.submit(self.item(1)).cancel()
        say(seed_of(self.service.call(self.item(2))))

    def meanwhile(self):
        assert seed_of(self.service.call(self.item(3), PATIENCE)) == 13

    def check(self, said, killed):
        assert said == [12] or (killed and not said)
        wait_until(lambda: self.unserved.stats().items == 1)
        for service in (self.service, self.unserved):
            service.shutdown()
        self.unserved.serve(seed_of)
        self.server.join()
        assert self.ours.result(PATIENCE) == 9
