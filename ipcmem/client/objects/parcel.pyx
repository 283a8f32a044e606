"""Splits any object into a payload and its arrays, and writes it as a message that keeps their blocks alive.

Shared arrays go by reference, and values are copied.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy
from ipcmem.client.gpu.contexts cimport is_page_locked
from ipcmem.client.memory.base_buffer cimport BaseBuffer
from ipcmem.client.memory.copier cimport copy_into_pool
from ipcmem.client.memory.copies cimport copy_bytes
from ipcmem.client.memory.tickets cimport reduce_buffer
from ipcmem.client.objects.builtin cimport is_builtin, is_scalar
from ipcmem.client.objects.parts cimport bytes_part, described_part, is_special, kind_of_type, numpy_part
from ipcmem.client.objects.parts cimport overlapping, pieces_to_copy, take_blocks, take_common_blocks, torch_part
from ipcmem.client.objects.parts cimport whole_layout
from ipcmem.client.objects.payload cimport BUFFER, BYTES, CUPY, ELEMENT_ALIGNMENT, INLINE_LIMIT, MARSHAL_VERSION, NUMPY
from ipcmem.client.objects.payload cimport PLAIN, REFERENCE, SHARED_STORAGE, SPECIAL, TORCH
from ipcmem.client.objects.payload cimport PyMarshal_WriteObjectToString, appended
from ipcmem.client.references.reference cimport Sending
from ipcmem.ledger.layout cimport ABSENT, COUNTER_SHIFT, Entry, Message, entries_of
from ipcmem.ledger.queue_steps cimport begin_message, list_block

import copyreg
from multiprocessing.reduction import ForkingPickler
from pickle import Pickler, dumps
from ipcmem.client.memory import copying
from ipcmem.client.memory.pool import built_in_pool
from ipcmem.client.objects import arrays, placing, tensors
from ipcmem.interop import torch_streams

INLINE_BYTES = INLINE_LIMIT
cdef uint64_t MESSAGE_LIMIT = placing.MESSAGE_BYTES

# In a parcel, this loads as whether the parcel is being loaded read-only. Its row has the place -1.
READ_ONLY = Reference.__new__(Reference)

# A pipeline's items are mostly alike, so the last small table is kept. Nobody changes a list of rows.
cdef list last_rows = None
cdef bytes last_table = None

cdef object dump = Pickler.dump

# Another library's, which multiprocessing's pickler had before ours.
cdef object former_override = getattr(ForkingPickler, "reducer_override", None)


@cython.binding(True)
def reducer_override(pickler, obj):
    """For multiprocessing's pickler. A registered reducer would not do: torch replaces those when it is imported."""
    if former_override is not None and (reduced := former_override(pickler, obj)) is not NotImplemented:
        return reduced
    cdef int kind = kind_of_type(type(obj))
    return tensors.reduce_for_multiprocessing(obj) if kind == TORCH or kind == SPECIAL else NotImplemented


# Whether another library has a say in that pickler, before or after us.
cdef bint has_rival() except -1:
    return former_override is not None or ForkingPickler.reducer_override is not reducer_override


class _Pickler(Pickler):
    __slots__ = ("parcel",)

    def persistent_id(self, obj):
        cdef type cls = type(obj)
        if is_scalar(obj) or cls is dict or cls is list or cls is tuple:
            return None
        cdef int kind = kind_of_type(cls)
        cdef Parcel parcel = self.parcel
        if kind <= SPECIAL or (parcel.mover is not None and kind > REFERENCE and kind != TORCH):
            return None
        return parcel.add(obj, kind)

    def reducer_override(self, obj):
        cdef int kind = kind_of_type(type(obj))
        cdef Parcel parcel = self.parcel
        if kind == BUFFER:  # another daemon's, or a broken one
            return reduce_buffer(obj)
        if parcel.mover is not None:
            reduced = parcel.mover.reduce(obj) if kind == SPECIAL or kind == TORCH else NotImplemented
            return ForkingPickler.reducer_override(self, obj) if reduced is NotImplemented and has_rival() else reduced
        if parcel.dialect is not None and kind > PLAIN and parcel.dialect.diverts(obj):
            return parcel.dialect.reduce(obj)
        if is_special(obj, kind):
            return arrays.reduce_special(obj, parcel.snapshot)
        if parcel.dialect is not None and has_rival():
            return ForkingPickler.reducer_override(self, obj)
        return NotImplemented


class MultiprocessingPickler(_Pickler):
    """A parcel's pickler, with the reducers that are registered with multiprocessing's."""

    __slots__ = ()

    @property
    def dispatch_table(self):
        return {**copyreg.dispatch_table, **ForkingPickler._extra_reducers}


@cython.final
@cython.freelist(8)
cdef class Parcel:
    """Takes the object apart at once. Before it can travel, `place` must have copied its values.

    In a `snapshot`, every array but a `Buffer` is a value. With a `mover`, the object is pickled as multiprocessing
    would, and that decides what becomes of tensors. `writable` is that of `Client.share`. The references that are
    `given` are of values that nobody else has, so they need no copy. A `dialect` is an executor's.
    """

    def __cinit__(
        self, BaseSession session, obj, stream=None, bint snapshot=False, mover=None, writable=None, given=(),
        dialect=None,
    ):
        cdef int kind = kind_of_type(type(obj))
        self.session, self.mover, self.dialect, self.references, self.parts = session, mover, dialect, [], []
        self.sizes.spilled, self.snapshot, self.writable, self.given = -1, snapshot, writable, given
        if stream is not None:
            self.order = session.fences.order_on(stream)
            self.is_named = self.order is not None
        if kind > SPECIAL and (mover is None or kind == TORCH) and self.add_part(obj, kind) is not None:
            return  # a lone array has no body
        self.seen, self.body = {}, []
        cls = MultiprocessingPickler if mover is not None else _Pickler if dialect is None else dialect.pickler
        if cls is MultiprocessingPickler and not has_rival() and is_builtin(obj):
            self.write(dumps(obj))  # nothing in it needs our hooks
            return
        elif mover is not None:
            pickler = cls(self)
        elif type(obj) is dict and self.add_flat(obj):
            return  # it went through marshal
        else:
            pickler = cls(self, 5, buffer_callback=self.add_pickle_buffer)
        pickler.parcel, self.tickets = self, Tickets.__new__(Tickets)
        self.tickets.is_unsent = True
        self.tickets.collect(dump, pickler, obj)
        self.seen = None

    # We are the pickler's file. It hands a large `bytes` over as it is, so that is copied only once.
    def write(self, chunk):
        cdef bytes kept = chunk if type(chunk) is bytes else bytes(chunk)
        self.body.append(kept)
        self.sizes.body_size += len(kept)

    def add_pickle_buffer(self, buffer):
        """Returns whether the pickler's buffer stays in the pickle."""
        cdef Part part = bytes_part(buffer.raw())
        if part.nbytes:
            self.admit(part)
        return not part.nbytes

    # In the flat form, a tuple stands for a part.
    cdef bint add_flat(self, dict items) except -1:
        cdef int kind
        cdef dict flat = items.copy()
        for key, value in flat.items():
            if not is_scalar(key):
                return False
            if not is_scalar(value):
                kind = kind_of_type(type(value))
                index = self.add(value, kind) if kind > SPECIAL else None
                if index is None:
                    return False
                flat[key] = (index,)
        cdef bytes body = PyMarshal_WriteObjectToString(flat, MARSHAL_VERSION)
        self.body.append(body)
        self.sizes.body_size, self.seen = len(body), None
        return True

    cdef add(self, obj, int kind):
        known = self.seen.get(<uintptr_t><void*>obj)
        if known is None:
            known = self.seen[<uintptr_t><void*>obj] = obj, self.add_part(obj, kind)
        return (<tuple>known)[1]

    # Returns the part's index, or None to leave the object to pickle.
    cdef add_part(self, obj, int kind):
        cdef Part part
        if kind == BUFFER or kind == REFERENCE:
            return self.add_reference(obj, kind)
        if self.mover is not None:
            return self.add_moved(obj)
        if self.dialect is not None and self.dialect.diverts(obj):
            return None
        if kind == NUMPY:
            part = numpy_part(obj)
        else:
            part = torch_part(obj) if kind == TORCH else described_part(obj, kind)
        return None if part is None else self.admit(part)

    # A tensor that is all of its storage needs no pickle.
    cdef add_moved(self, tensor):
        cdef tuple layout = whole_layout(tensor)
        cdef BaseBuffer buffer = None if layout is None else self.mover.find(tensor, layout)
        if buffer is None or buffer.reference.session is not self.session or buffer.nbytes != layout[2]:
            return None
        cdef tuple row = (
            TORCH | SHARED_STORAGE, self.place_of(buffer.reference), layout[0], layout[1], buffer.offset, None,
            buffer.readonly, None,
        )
        self.parts.append(row + (True,) if buffer.reference.is_value else row)
        return len(self.parts) - 1

    cdef add_reference(self, obj, int kind):
        cdef BaseBuffer buffer = <BaseBuffer>obj if kind == BUFFER else None
        cdef Reference reference = <Reference>obj if buffer is None else buffer.reference
        if reference is READ_ONLY:
            self.parts.append((kind, -1))
            return len(self.parts) - 1
        if reference.session is not self.session or reference.error is not None:
            return None
        if buffer is None:
            self.parts.append((kind, self.place_of(reference)))
        else:
            self.parts.append((
                kind, self.place_of(reference), buffer.shape, buffer.wire_dtype, buffer.offset,
                buffer.explicit_strides, buffer.readonly, None,
            ))
        return len(self.parts) - 1

    # Decides whether an array is a value, which is copied, or is shared and goes by reference.
    cdef admit(self, Part part):
        cdef Reference found = part.find_in_pool(self.session)
        part.is_apart = self.dialect is not None and (part.kind == NUMPY or part.kind == BYTES)
        if found is None or self.snapshot or part.is_apart or (found.is_value and found not in self.given):
            self.to_copy, part.is_value = appended(self.to_copy, part), self.writable is not True
            part.on_streams = part.device >= 0 or (part.nbytes > 0 and is_page_locked(part.address))
            self.awaits_download |= part.on_streams and part.device < 0
            if part.kind == TORCH and part.nbytes and found is None:
                part.require_elements()
            if found is not None and found.narrow is not None and self.is_named:
                self.session.fences.wait(self.session.fences.cover([found], False))
        else:
            part.reference, part.is_value = found, found.is_value
            if part.kind == TORCH:
                self.pooled_tensors = appended(self.pooled_tensors, part)
        self.parts.append(part)
        return len(self.parts) - 1

    cdef Py_ssize_t place_of(self, Reference reference) except -1:
        if not self.references:
            self.references.append(reference)
        if reference is self.references[0]:
            return 0
        if self.places is None:
            self.places = {}
        place = self.places.setdefault(reference, len(self.references))
        if place == len(self.references):
            self.references.append(reference)
        return place

    cdef bint has_copies(self) noexcept:
        return self.to_copy is not None or self.sizes.body_size > MESSAGE_LIMIT

    cpdef bint plan(self, BasePool chosen, bint together=False, bint stay=False, uint64_t room=0) except -1:
        """Decides where each value goes, and returns whether `place` has work to do.

        With `together` they share blocks, and none rides along. With `stay`, `chosen` takes no array off its GPU.
        The pickle and the small arrays get a block too if they need more than `room`, or by default than a message has.
        """
        cdef Piece piece
        room = room or MESSAGE_LIMIT
        if self.pieces is not None:
            return len(self.pieces) > 0 or self.awaits_download
        if self.to_copy is None and self.sizes.body_size <= room:
            return False
        cdef list pieces = [], riders = []
        cdef uint64_t inline_size = 0
        for piece in () if self.to_copy is None else pieces_to_copy(self.to_copy, together):
            if (
                piece.device < 0 and piece.nbytes <= INLINE_LIMIT and len(piece.members) == 1 and not together
                and (chosen is None or chosen.is_host) and self.writable is not True and not piece.has(BYTES)
            ):
                riders.append(piece)
                inline_size += padded(piece.nbytes)
            else:
                piece.pool = self.destination(piece, None if stay and piece.device >= 0 else chosen)
                piece.out_of_band = (<Part>piece.members[0]).kind == BYTES and len(piece.members) == 1
                pieces.append(piece)
        if inline_size + self.sizes.body_size > room:
            piece = Piece.__new__(Piece)
            piece.nbytes = inline_size + self.sizes.body_size
            piece.pool = placing.pool_for_pickle(self.session, chosen if room == MESSAGE_LIMIT else None, piece.nbytes)
            pieces.append(piece)
        self.pieces, self.riders, self.sizes.inline_size, self.together = pieces, riders, inline_size, together
        if torch_streams.has_joined_nccl and not self.is_named:
            self.choose_order()
        return len(pieces) > 0 or self.awaits_download

    cdef choose_order(self):
        cdef Part part
        cdef list parts = [row for row in self.parts if type(row) is Part]
        if sources := [part.owner for part in parts if part.on_streams]:
            references = self.references + [part.reference for part in parts if part.reference is not None]
            order = self.session.fences.order_for(references, sources)
            self.order, self.is_wide = None if order.is_wide else order, order.is_wide

    # The chosen pool, unless an array could not keep its type there.
    cdef BasePool destination(self, Piece piece, BasePool chosen):
        if chosen is not None and not (piece.has(NUMPY) or piece.has(BYTES) if chosen.is_device else piece.has(CUPY)):
            return chosen
        pool = self.session.built_in_pools.get(piece.device)
        return built_in_pool(self.session, piece.device) if pool is None else pool

    cpdef place(self, double until):
        """Allocates and copies as `plan` has decided. After PoolExhausted it holds nothing, and can be tried again."""
        cdef Piece piece, spilled = None
        cdef list pieces = self.pieces
        if self.awaits_download:
            (self.order or self.session.fences.every_stream()).finish()
            self.awaits_download = False
        if not pieces:
            return
        self.session.check()
        try:
            if not (take_common_blocks(pieces) if self.together else take_blocks(pieces)):
                placing.allocate(self.session, pieces, until, self.together)
            if (<Piece>pieces[-1]).members is None:
                spilled, pieces = pieces[-1], pieces[:-1]
            for piece in pieces:
                piece.start += piece.padding
                piece.locate_members(piece.reference, piece.start, False)
            self.copying = copy_into_pool(self.session, pieces, self.order)
            if spilled is not None:
                self.write_data(spilled.reference.host_bytes() + spilled.start)
                self.sizes.spilled = self.place_of(spilled.reference)
            self.pieces = []
        finally:
            for piece in self.pieces:
                piece.reference, piece.start = None, 0

    # Makes the table, and returns the payload's size.
    cdef size_t seal(self) except 0:
        cdef Piece piece
        cdef Part part
        cdef int64_t start = 0
        cdef bint plain = True
        if self.table is None:
            if self.pooled_tensors is not None and len(self.pooled_tensors) > 1:
                for piece in overlapping(self.pooled_tensors, True, True):
                    part = piece.members[0]
                    piece.locate_members(part.reference, part.offset - <int64_t>(part.address - part.low), True)
            for piece in () if self.riders is None else self.riders:
                piece.locate_members(None, 0, False)
                (<Part>piece.members[0]).storage = start, piece.nbytes
                start += padded(piece.nbytes)
            rows = [self.row_of(row) if type(row) is Part else row for row in self.parts]
            if self.is_named:
                self.references = [self.order.fenced(reference) for reference in self.references]
            for row in rows:
                plain &= len(<tuple>row) == 2 or type((<tuple>row)[3]) is str
            self.table = marshalled_table(rows) if plain else padded_table(dumps(rows, 5))
            self.sizes.table_size = len(self.table)
        cdef size_t data_size = self.sizes.inline_size + self.sizes.body_size if self.sizes.spilled < 0 else 0
        return sizeof(Payload) + self.sizes.table_size + data_size

    cdef tuple row_of(self, Part part):
        kind, place = part.kind | part.flags, -1 if part.reference is None else self.place_of(part.reference)
        if not part.is_value:
            return kind, place, part.shape, part.wire_dtype, part.offset, part.strides, part.readonly, part.storage
        self.has_values |= part.reference is not None
        return (
            kind, place, part.shape, part.wire_dtype, part.offset, part.strides, self.writable is False, part.storage,
            True,
        )

    # Once only: it lets go of the sources, which their owner may then resize.
    cdef int write_payload(self, char* target) except -1:
        memcpy(target, &self.sizes, sizeof(Payload))
        memcpy(target + sizeof(Payload), <char*>self.table, self.sizes.table_size)
        if self.sizes.spilled < 0:
            self.write_data(target + sizeof(Payload) + self.sizes.table_size)
        self.parts = self.to_copy = self.riders = self.body = None
        if self.tickets is not None:
            self.tickets.is_unsent = False
        return 0

    cdef int write_data(self, char* target) except -1:
        cdef Piece piece
        cdef bytes chunk
        for piece in () if self.riders is None else self.riders:
            if piece.shape is None:
                memcpy(target, <void*>piece.source, piece.nbytes)
            else:
                piece.target, piece.target_device = <uintptr_t>target, -1
                copying.pack_on_host(piece)
            target += padded(piece.nbytes)
        for chunk in () if self.body is None else self.body:
            copy_bytes(target, <char*>chunk, len(chunk))
            target += len(chunk)
        return 0

    @property
    def pickle_size(self):
        return self.sizes.body_size

    def payload(self):
        cdef bytes payload = PyBytes_FromStringAndSize(NULL, self.seal())
        self.write_payload(PyBytes_AS_STRING(payload))
        return payload


def parcel_of(BaseSession session, list references, list rows, bytes data, inline_size, body_size, spilled):
    """The parcel of an object that another daemon's client has taken apart, over copies of its blocks."""
    cdef Parcel parcel = Parcel(session, {})
    if len(data) != (inline_size + body_size if spilled < 0 else 0):
        raise ValueError("a parcel's bytes do not have the size that it gives")
    parcel.references, parcel.parts, parcel.body = references, rows, [data]
    parcel.sizes = Payload(0, inline_size, body_size, spilled)
    return parcel


cdef bytes marshalled_table(list rows):
    global last_rows, last_table
    cdef bytes table = last_table if rows else b""
    if rows and rows != last_rows:
        table = padded_table(PyMarshal_WriteObjectToString(rows, MARSHAL_VERSION))
        if len(table) <= INLINE_LIMIT:
            last_rows, last_table = rows, table
    return table


cdef inline uint64_t padded(uint64_t size) noexcept:
    return (size + ELEMENT_ALIGNMENT - 1) // ELEMENT_ALIGNMENT * ELEMENT_ALIGNMENT


cdef bytes padded_table(bytes table):
    return table.ljust(padded(sizeof(Message) + len(table)) - sizeof(Message), b"\0")


# Each fence with the place of its reference; None if there is no fence.
cdef list fences_of(list references, bint is_wide):
    cdef Reference reference
    cdef list entries = None
    cdef Sending sending = None
    cdef Py_ssize_t place
    for place, reference in enumerate(references):
        if reference.fences is not None or reference.fencer() is not None:
            if entries is None:
                entries, sending = [], Sending(references, is_wide)
            for fence in reference.fences_to_send(sending):
                entries.append((place, fence))
    return entries


cpdef Reference write_message(BasePool pool, Parcel parcel, timeout, bint ask=True, size_t spare=0):
    """Without `ask`, returns None where it would have to wait or to call the daemon. `spare` bytes stay at its end."""
    pool.session.check()
    cdef size_t payload_size = parcel.seal()
    cdef list fences = fences_of(parcel.references, parcel.is_wide)
    cdef size_t i, listed = len(parcel.references), fence_count = 0 if fences is None else len(fences)
    cdef size_t size = sizeof(Message) + (listed + fence_count) * sizeof(Entry) + payload_size + spare
    cdef Reference part, reference = pool.allocate(size, timeout) if ask else pool.take(size)
    if not ask and (reference is None or not reference.is_mapped(False)):
        return None
    cdef Message* message = <Message*>reference.host_bytes()
    cdef Entry* entries = entries_of(message) + listed
    for i in range(fence_count):
        entries[i] = Entry(fences[i][0], fences[i][1])
    parcel.write_payload(<char*>(entries + fence_count))
    begin_message(reference.session.t, reference.ref.block, reference.ref.generation, message, fence_count)
    reference.message, reference.tickets = message, parcel.tickets
    for part in parcel.references:
        if not list_block(reference.session.t, message, part.ref.block, part.ref.generation):
            raise OverflowError(f"a buffer cannot have more than {ABSENT - 1} references")
    return reference


cpdef list fences_in(Reference reference):
    """Of a message that this process has written: the last fence of each counter."""
    cdef Entry* fences = entries_of(reference.message) + reference.message.listed
    ordered = sorted([fences[i].value for i in range(reference.message.fence_count)])
    return list({fence >> COUNTER_SHIFT: fence for fence in ordered}.values())
