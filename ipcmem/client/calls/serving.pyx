"""The serving side: taking requests, running the function, and sending each caller its reply."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from ipcmem.client.channels.channel cimport Channel, bare_queue, note_sent, stamp
from ipcmem.client.channels.inbox cimport Delivery, Inbox, give_all_back, prepare_batch
from ipcmem.client.objects.contents cimport LAST_MAPPED, OWN, Contents, own_together, read_message
from ipcmem.client.objects.owning cimport drop_together
from ipcmem.client.objects.parcel cimport Parcel, fences_in, write_message
from ipcmem.client.references.base_session cimport BaseSession
from ipcmem.client.references.reference cimport Reference, reference_to
from ipcmem.ledger.call_steps cimport Envelope, begin_call, envelope_of, is_awaited, send_reply
from ipcmem.ledger.layout cimport BLOCK_MASK, COUNTER_SHIFT, KIND_SHIFT, Message, load
from ipcmem.ledger.queue_steps cimport count_dropped
from ipcmem.system.clib cimport monotonic
from ipcmem.system.forking cimport incarnation

from contextlib import suppress
from ipcmem.client.calls import failures, room
from ipcmem.client.channels.blame import is_interruption
from ipcmem.errors import IpcMemError, ShutDown

cdef double EAGER_SECONDS = 1e-3  # in which a server with nothing else to do spins for the GPU work behind a reply


@cython.final
cdef class Request:
    """One that has begun."""

    cdef Delivery delivery
    cdef Channel mailbox
    cdef Envelope envelope
    cdef Reference reply
    cdef bint is_error

    cdef bint is_wanted(self) noexcept:
        return is_awaited(self.mailbox.queue, self.mailbox.size, &self.envelope)

    def fail(self):
        self.delivery.fail()

    def deliver(self):
        cdef Channel mailbox = self.mailbox
        cdef Reference reply = self.reply
        if self.delivery.owner != incarnation:  # the function has forked, and its child has returned too
            return
        stamp(reply)
        if send_reply(
            mailbox.session.t, mailbox.queue, mailbox.size, &self.envelope, reply.ref.block, reply.ref.generation,
            self.is_error,
        ):
            note_sent(reply)
        self.reply = None
        self.delivery.acknowledge()


# None if nobody waits for it any more.
cdef Request begin(BaseSession session, Delivery delivery):
    cdef Request request = Request.__new__(Request)
    cdef Channel service = delivery.channel
    request.delivery = delivery
    request.envelope = envelope_of(<Message*>delivery.message.host_bytes(), delivery.message.extent())[0]
    cdef uint64_t name = request.envelope.mailbox
    cdef Reference mailbox = reference_to(session, name & BLOCK_MASK, name >> KIND_SHIFT)
    if mailbox is not None:
        request.mailbox = bare_queue(mailbox)
        if begin_call(request.mailbox.queue, request.mailbox.size, &request.envelope):
            return request
    if delivery.discard():
        count_dropped(service.queue)
    return None


@cython.final
cdef class Server:
    """With a `dialect`, it is an executor's worker: whatever a task raises is its outcome, and no retry is free."""

    cdef Inbox service
    cdef BaseSession session
    cdef object function, dialect
    cdef Py_ssize_t most  # in a batch; 0 if the function takes no list
    cdef double linger
    cdef uint64_t last_fence

    def __init__(self, Inbox service, function, Py_ssize_t most=0, double linger=0, dialect=None):
        self.service, self.session, self.function, self.dialect = service, service.session, function, dialect
        self.most, self.linger = most, linger

    def run(self, Py_ssize_t limit=-1):
        """Until the service has ended and is drained, or for so many requests."""
        cdef list batch = []
        try:
            while limit and self.gather(batch):
                limit -= self.serve(batch)
                batch.clear()
                if self.last_fence:
                    self.hurry()
        except BaseException as error:
            self.give_up(batch, self.dialect is None and isinstance(error, KeyboardInterrupt))
            raise
        finally:
            give_all_back(batch)

    cdef bint ends_server(self, error) except -1:
        if self.dialect is not None or isinstance(error, Exception):
            return False
        return isinstance(error, SystemExit) or is_interruption(error)

    cdef bint gather(self, list batch) except -1:
        try:
            return self.service.gather(batch, self.most or 1, INFINITY, self.linger)
        except ShutDown:
            return False

    # Returns how many have begun.
    cdef Py_ssize_t serve(self, list batch) except -1:
        cdef Request request
        cdef list requests = [], loaded = [], inputs = [], memories = []
        prepare_batch(batch, True, None)
        for delivery in batch:
            if (request := begin(self.session, delivery)) is not None:
                requests.append(request)
        if len(requests) > 1:
            with suppress(IpcMemError, OSError, MemoryError):  # each then tries for itself
                memories = own_together([contents_of(request.delivery) for request in requests])
        for request in requests:
            try:
                inputs.append(self.load(request.delivery))
                loaded.append(request)
            except BaseException as error:
                if self.ends_server(error):
                    raise
                self.refuse(request, failures.unloadable(error, "request"))
        if loaded:
            self.apply(loaded, inputs)
        inputs = None
        drop_together(memories)
        return len(requests)

    cdef load(self, Delivery delivery):
        cdef bint is_last = self.dialect is not None and delivery.attempt >= load(&self.service.queue.max_deliveries)
        return contents_of(delivery).load(LAST_MAPPED if is_last else OWN)

    cdef apply(self, list requests, list inputs):
        cdef Request request
        cdef list results
        if len(requests) == 1:
            (<Request>requests[0]).delivery.leave_batch()
        try:
            if self.most:
                results = failures.check_batch(self.function(inputs), len(requests))
            else:
                results = [self.function(inputs.pop())]
        except BaseException as error:
            if self.ends_server(error):
                raise
            if len(requests) == 1:
                return self.refuse(requests[0], error)
            return self.give_up([request.delivery for request in requests], False)  # so they come again, each alone
        for request, result in zip(requests, results):
            try:
                if request.is_wanted():
                    request.reply = self.write(result)
            except BaseException as error:
                if self.ends_server(error):
                    raise
                self.refuse(request, failures.unsendable(error, "result"))
            else:
                self.finish(request)

    cdef Reference write(self, obj):
        cdef Parcel parcel = Parcel.__new__(Parcel, self.session, obj, None, False, None, None, (), self.dialect)
        if parcel.has_copies():
            room.place_now(parcel)
        return write_message(self.service.messages, parcel, None)

    cdef refuse(self, Request request, error):
        request.reply, request.is_error = self.write(failures.pack(self.session, error, self.dialect)), True
        self.finish(request)

    # A reply waits for the GPU work behind it, so that a death in mid-kernel is retried too.
    cdef finish(self, Request request):
        cdef Delivery delivery = request.delivery
        cdef tuple fences = ()
        if request.reply is None:
            return delivery.acknowledge()
        if self.session.fencers:
            ours = {fencer.index for fencer in self.session.fencers}
            fences = tuple([fence for fence in fences_in(request.reply) if fence >> <int>COUNTER_SHIFT in ours])
            fences += self.session.fences.cover(references_of([delivery]))
        if not fences:
            return request.deliver()
        request.delivery = delivery.move()
        self.session.claims.append((fences, request.deliver, request.fail))
        self.session.draining += 1
        self.session.rouse()
        self.last_fence = fences[-1]

    cdef hurry(self):
        cdef double until = monotonic() + EAGER_SECONDS
        with suppress(IpcMemError):  # `collect` meets it again
            while monotonic() < until and not self.service.has_news():
                if self.session.wait_for_fence(self.last_fence, monotonic() + EAGER_SECONDS / 20):
                    break
        self.last_fence = 0
        self.session.collect()

    # Our kernels may still be writing to their buffers, and the next server would not wait for them.
    cdef give_up(self, list deliveries, bint is_free):
        cdef Delivery delivery
        try:
            with suppress(IpcMemError):  # their failure will do as an end
                self.session.fences.wait(self.session.fences.cover(references_of(deliveries), False))
        finally:
            for delivery in deliveries:
                delivery.give_back() if is_free else delivery.fail()


# An error is the call's outcome, so this does not settle the delivery as `Delivery.open` would.
cdef Contents contents_of(Delivery delivery):
    if delivery.contents is None:
        delivery.contents = read_message(delivery.message)
    return delivery.contents


cdef list references_of(list deliveries):
    cdef Delivery delivery
    return [each for delivery in deliveries if delivery.contents is not None for each in delivery.contents.references]
