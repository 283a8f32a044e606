"""Puts an object together again from a parcel's payload and references."""

cimport cython
from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory, PyMemoryView_GET_BUFFER
from libc.stdint cimport int64_t, uint8_t, uintptr_t
from libc.string cimport memcmp, memcpy
from ipcmem.client.memory.base_buffer cimport BaseBuffer, copy_as_array, load_torch, look_up_dtype, make_buffer, torch
from ipcmem.client.memory.base_buffer cimport unfinished_tensor
from ipcmem.client.memory.copies cimport copy_bytes
from ipcmem.client.objects.owning cimport PrivateBytes, make_own
from ipcmem.client.objects.payload cimport BUFFER, BYTES, CUPY, DTYPE, ELEMENT_ALIGNMENT, INLINE_LIMIT, KIND, KIND_BITS
from ipcmem.client.objects.payload cimport NUMPY, OFFSET, PARAMETER, PICKLE_MARK, PLACE, READONLY, REFERENCE
from ipcmem.client.objects.payload cimport REQUIRES_GRAD, SHAPE, SHARED_ROW, SHARED_STORAGE, STORAGE, STRIDES, TORCH
from ipcmem.client.objects.payload cimport PyMarshal_ReadObjectFromString, appended
from ipcmem.client.references.mapping cimport Mapping
from ipcmem.client.references.reference cimport Siblings, broken_reference, reference_to
from ipcmem.ledger.layout cimport LENT, LENT_TO_WRITE, MESSAGE, Entry, Message, entries_of, size_of

import numpy
import sys
from pickle import Unpickler, UnpicklingError, loads
from ipcmem.client.memory import copying
from ipcmem.client.objects import tensors
from ipcmem.errors import StaleBuffer
from ipcmem.interop import cupy as interop_cupy, torch as interop_torch

cdef enum:
    FEW_REFERENCES = 4  # up to this many, each has a release fence of its own

# A pipeline's items are mostly alike, so the last small table is kept. Nobody changes a list of rows.
cdef bytes last_table = b""
cdef list last_rows = []


@cython.final
@cython.no_gc
cdef class PickleFile:
    """Lets an unpickler read shared memory, so that a large `bytes` is copied only once."""

    cdef const char* data
    cdef size_t left

    def read(self, size_t size):
        size = min(size, self.left)
        self.data += size
        self.left -= size
        return (self.data - size)[:size]

    def readinto(self, memoryview target):
        cdef size_t size = min(<size_t>len(target), self.left)
        copy_bytes(PyMemoryView_GET_BUFFER(target).buf, self.data, size)
        self.data += size
        self.left -= size
        return size

    def readline(self):
        raise UnpicklingError("this pickle has been overwritten")  # only the oldest protocols have lines


class _Unpickler(Unpickler):
    __slots__ = ("parts",)

    def persistent_load(self, index):
        return (<list>self.parts)[index]


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Contents:
    cpdef load(self, Access access):
        """The object. Arrays wait here for their sender's GPU work; buffers do not."""
        cdef const char* data = self.data if self.sizes.spilled < 0 else self.spilled_data(access == READ)
        cdef list built = self.build(data, access)
        cdef const char* body = data + self.sizes.inline_size
        cdef PickleFile file
        if not self.sizes.body_size:
            return built[0]
        if <uint8_t>body[0] != PICKLE_MARK:
            flat = PyMarshal_ReadObjectFromString(body, self.sizes.body_size)
            for key, value in (<dict?>flat).items():
                if type(value) is tuple:
                    flat[key] = built[value[0]]
            return flat
        self.unpickling = self.sizes.body_size
        if not built:
            return loads(PyMemoryView_FromMemory(<char*>body, self.sizes.body_size, PyBUF_READ))
        file = PickleFile.__new__(PickleFile)
        file.data, file.left = body, self.sizes.body_size
        unpickler = _Unpickler(file, buffers=[built[i] for i, row in enumerate(self.rows) if row[KIND] == <int>BYTES])
        unpickler.parts = built
        return unpickler.load()

    cdef const char* spilled_data(self, bint readonly) except NULL:
        cdef Reference reference = self.references[self.sizes.spilled]
        cdef Mapping mapping = reference.expose(readonly, False)
        if mapping.device >= 0 or not reference.covers(0, self.sizes.inline_size + self.sizes.body_size):
            raise StaleBuffer("this message has been overwritten")
        return <char*>mapping.address + reference.block().offset

    # Whether the row is a value whose bytes this reader must leave alone, although it may write to it.
    cdef bint needs_own(self, tuple row, Access access) except -1:
        if len(row) <= SHARED_ROW or access >= READ or <Py_ssize_t>row[PLACE] < 0:
            return False
        if row[READONLY] or <int>row[KIND] & SHARED_STORAGE:
            return False
        cdef Reference reference = self.references[row[PLACE]]
        reference.check()
        return access != LAST or reference.lending() != 0

    # By place; None if no row needs bytes of its own.
    cdef dict to_own(self, Access access):
        cdef tuple row
        cdef dict own = None
        for row in self.rows:
            if self.needs_own(row, access):
                own = {} if own is None else own
                own[row[PLACE]] = self.references[row[PLACE]]
        return own

    # A claim must cover the GPU work on the copies.
    cdef int adopt(self, dict own) except -1:
        self.own = own
        self.references = self.references + [copy for copy in own.values() if type(copy) is Reference]
        return 0

    # By place, as `make_own` leaves them.
    cdef dict own_bytes(self, Access access):
        cdef dict own
        if self.is_prepared:
            self.is_prepared = False
            return self.own
        if (own := self.to_own(access)) is not None:
            make_own(own, access not in (APART, LAST_COPIED), access in (LAST_MAPPED, LAST_COPIED))
            self.adopt(own)
        return own

    cdef list build(self, const char* data, Access access):
        cdef tuple row
        cdef int kind
        cdef BaseBuffer buffer
        cdef Reference reference
        cdef bint readonly = access == READ, is_value, protected
        cdef Py_ssize_t place
        cdef list built = [], unfinished = None
        cdef dict storages = None, own = self.own_bytes(access)
        for row in self.rows:
            kind, place, is_value = <int>row[KIND] & KIND_BITS, row[PLACE], len(row) > SHARED_ROW
            if kind == REFERENCE:
                built.append(readonly if place < 0 else self.references[place])
                continue
            if place < 0:
                built.append(self.rider(row, data, access))
                continue
            if kind == TORCH and row[STORAGE] is not None and storages is None:
                storages = {}
            memory = self.references[place] if own is None or place not in own else own[place]
            if type(memory) is PrivateBytes:
                built.append(private_part(row, memory, storages))
                continue
            reference, protected = memory, readonly or row[READONLY]
            buffer = make_buffer(reference, row[SHAPE], row[DTYPE], row[OFFSET], row[STRIDES], protected)
            if is_value and reference.error is None:
                reference.is_value = access != COMMON
                if access >= READ:
                    reference.lend(LENT if readonly else LENT_TO_WRITE)
            if kind == TORCH:
                tensor, unfinished = unfinished_tensor(buffer), appended(unfinished, buffer)
                if row[STORAGE] is not None:
                    share_storage(tensor, row, reference, buffer.readonly, storages)
                if <int>row[KIND] & SHARED_STORAGE:
                    tensor = tensors.with_shared_storage(tensor, is_value)
                built.append(with_flags(tensor, row[KIND]))
            elif kind == BUFFER or kind == NUMPY:
                built.append(buffer if kind == BUFFER else buffer.as_numpy())
            else:
                built.append(
                    interop_cupy.view(copying.for_kernels(buffer)) if kind == CUPY else memoryview(buffer.as_numpy())
                )
        for buffer in () if unfinished is None else unfinished:
            buffer.reference.expose(buffer.readonly)  # which waits for the sender's fences
        return built

    cdef rider(self, tuple row, const char* data, Access access):
        cdef uint64_t start = row[STORAGE][0], size = row[STORAGE][1]
        cdef bint is_numpy = <int>row[KIND] & KIND_BITS == NUMPY
        cdef bint readonly = is_numpy and (access == READ or row[READONLY])
        if size > INLINE_LIMIT or start > self.sizes.inline_size or start + size > self.sizes.inline_size:
            raise StaleBuffer("this message has been overwritten")
        if access == COMMON and not <uintptr_t>(data + start) % ELEMENT_ALIGNMENT:
            array = self.rider_in_place(row, data + start, readonly)
        else:
            array = copy_as_array(data + start, size, row[SHAPE], row[DTYPE], row[OFFSET], row[STRIDES], readonly)
        return array if is_numpy else with_flags(interop_torch.from_numpy(array), row[KIND])

    cdef rider_in_place(self, tuple row, const char* start, bint readonly):
        cdef Reference block = self.owner if self.sizes.spilled < 0 else self.references[self.sizes.spilled]
        cdef Reference viewed = block.twin(())
        viewed.message = block.message
        cdef int64_t offset = start - block.host_bytes() + <int64_t>row[OFFSET]
        array = make_buffer(viewed, row[SHAPE], row[DTYPE], offset, row[STRIDES]).as_numpy()
        if readonly:
            array.setflags(write=False)
        return array

    def detach(self):
        """Makes the values that it has loaded independent of their blocks, to which a later reader may write."""
        for memory in () if self.own is None else self.own.values():
            if type(memory) is PrivateBytes:
                (<PrivateBytes>memory).detach()

    cpdef list values(self):
        """The references of the values in its blocks that readers could write to."""
        cdef tuple row
        return [
            self.references[row[PLACE]]
            for row in self.rows if len(row) > SHARED_ROW and row[PLACE] >= 0 and not row[READONLY]
        ]

    @property
    def has_buffers(self):
        return any([<int>row[KIND] == BUFFER for row in self.rows])

    @property
    def message(self):
        """The name of the message that `read_message` has read."""
        return self.owner.name

    def names_whole_block(self, tuple row):
        """As those of a `Shared` and a `Packed` do, which have tables of their own."""
        return <int>row[KIND] == REFERENCE

    def form(self):
        """All but the blocks, as `parcel_of` takes it."""
        cdef Payload* sizes = &self.sizes
        cdef bytes data = self.data[:sizes.inline_size + sizes.body_size] if sizes.spilled < 0 else b""
        return self.rows, data, sizes.inline_size, sizes.body_size, sizes.spilled

    cpdef bint is_quick(self, Access access) except -1:
        """Whether `load` needs no mapping, no import, no copy and little time, once the fences have passed."""
        cdef int kind
        if self.sizes.inline_size + self.sizes.body_size >= 1 << 16 or len(self.rows) >= 256:
            return False
        for row in self.rows:
            kind = <int>row[KIND] & KIND_BITS
            if kind == TORCH and "torch" not in sys.modules or kind == CUPY and "cupy" not in sys.modules:
                return False
            if kind == REFERENCE and row[PLACE] < 0:  # a `Shared`, whose arrays are not in this table
                return False
            if kind > REFERENCE and row[PLACE] >= 0 and (reference := self.references[row[PLACE]]).error is None:
                if not reference.is_mapped(access == READ or row[READONLY]) or self.needs_own(row, access):
                    return False
        return True


# Gives them the bytes for their next `load` as OWN in one go, so that one mapping or one launch serves a whole batch.
# Returns them for `drop_together`.
cdef list own_together(list batch):
    cdef Contents contents
    cdef list each = [contents.to_own(OWN) or {} for contents in batch]
    cdef dict own, common = {(i, place): own[place] for i, own in enumerate(each) for place in own}
    if common:
        make_own(common, True, False)
        for i, contents in enumerate(batch):
            contents.adopt({place: common[i, place] for place in each[i]})
            contents.is_prepared = True
    return list(common.values())


cdef list read_table(const char* start, size_t size):
    global last_table, last_rows
    if size == <size_t>len(last_table) and not memcmp(start, <char*>last_table, size):
        return last_rows
    cdef bytes table = start[:size]
    if table[0] == PICKLE_MARK:
        return loads(table)
    cdef list rows = PyMarshal_ReadObjectFromString(table, size)
    if size <= INLINE_LIMIT:
        last_table, last_rows = table, rows
    return rows


cdef Contents new_contents(owner, const char* payload, uint64_t room, list references):
    cdef Contents contents = Contents.__new__(Contents)
    cdef Payload* sizes = &contents.sizes
    cdef Reference reference
    cdef Siblings siblings
    if room >= sizeof(Payload):
        memcpy(sizes, payload, sizeof(Payload))
    cdef uint64_t data_size = sizes.inline_size + sizes.body_size if sizes.spilled < 0 else 0
    if (sizes.table_size | sizes.inline_size | sizes.body_size) >> 60 or (
        sizeof(Payload) + sizes.table_size + data_size > room
    ):
        raise StaleBuffer("this message has been overwritten")
    cdef const char* table = payload + sizeof(Payload)
    contents.owner, contents.references, contents.data = owner, references, table + sizes.table_size
    contents.rows = read_table(table, sizes.table_size) if sizes.table_size else []
    if len(references) > FEW_REFERENCES:
        siblings = Siblings.__new__(Siblings)
        for reference in references:
            if reference.siblings is None:
                reference.siblings = siblings
                siblings.alive += 1
    return contents


cpdef Contents read_message(Reference reference):
    """What a message holds, with a reference of our own to each block that it lists."""
    cdef Message* message = <Message*>reference.host_bytes()
    cdef Message header = message[0]
    cdef Entry* entries = entries_of(message)
    cdef uint64_t i, room = size_of(reference.block().key) - sizeof(Message)
    cdef uint64_t count = header.listed + header.fence_count
    cdef tuple fences = None
    reference.check_tag(MESSAGE)
    if max(header.listed, header.fence_count, count) > room // sizeof(Entry):
        raise StaleBuffer("this message has been overwritten")
    reference.message = message
    cdef list references = []
    for i in range(header.listed):
        listed = reference_to(reference.session, entries[i].index, entries[i].value)
        references.append(broken_reference(StaleBuffer("this buffer is gone")) if listed is None else listed)
    for i in range(header.listed, count):
        if fences is None or entries[i].value != entries[i - 1].value:
            fences = (entries[i].value,)
        (<Reference>references[entries[i].index]).add_fences(fences)
    return new_contents(reference, <char*>(entries + count), room - count * sizeof(Entry), references)


cpdef Contents contents_of(bytes payload, list references):
    return new_contents(payload, payload, len(payload), references)


cdef with_flags(tensor, int flags):
    if not flags & (PARAMETER | REQUIRES_GRAD):
        return tensor
    load_torch()
    cls = torch.nn.Parameter if flags & PARAMETER else torch.Tensor
    return torch.Tensor._make_subclass(cls, tensor, flags & REQUIRES_GRAD != 0)


cdef private_part(tuple row, PrivateBytes memory, dict storages):
    cdef int kind = <int>row[KIND] & KIND_BITS
    array = numpy.ndarray(row[SHAPE], look_up_dtype(row[DTYPE])[0], memory, row[OFFSET], row[STRIDES])
    if kind != TORCH:
        return array if kind == NUMPY else memoryview(array)
    tensor = interop_torch.from_numpy(array)
    if row[STORAGE] is not None:
        share_storage(tensor, row, memory, False, storages)
    return with_flags(tensor, row[KIND])


# Tensors that name the same range of a block as their storage get one.
cdef int share_storage(tensor, tuple row, memory, bint readonly, dict storages) except -1:
    start, size = row[STORAGE]
    key = memory, start, size, readonly
    if key not in storages:
        if type(memory) is PrivateBytes:
            whole = interop_torch.from_numpy(numpy.ndarray(size, "uint8", memory, start))
        else:
            whole = unfinished_tensor(make_buffer(memory, size, "uint8", start, None, readonly))
        storages[key] = whole.untyped_storage()
    offset, misaligned = divmod(row[OFFSET] - start, tensor.element_size())
    if not misaligned:
        tensor.set_(storages[key], offset, tensor.shape, tensor.stride())
    return 0
