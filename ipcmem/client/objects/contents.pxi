# Puts an object together again from a parcel's payload and references.

cdef enum:
    FEW_REFERENCES = 4  # up to this many, each has a release fence of its own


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
    cdef readonly list references
    cdef object owner  # of the payload's memory
    cdef Payload sizes
    cdef const char* data
    cdef list rows
    cdef bint unpickling  # the object's own code may be running

    cpdef load(self, bint readonly):
        """The object. Arrays wait here for their sender's GPU work; buffers do not."""
        cdef const char* data = self.data if self.sizes.spilled < 0 else self.spilled_data(readonly)
        cdef list built = self.build(data, readonly)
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
        self.unpickling = True
        if not built:
            return loads(PyMemoryView_FromMemory(<char*>body, self.sizes.body_size, PyBUF_READ))
        file = PickleFile.__new__(PickleFile)
        file.data, file.left = body, self.sizes.body_size
        unpickler = _Unpickler(file, buffers=[built[i] for i, row in enumerate(self.rows) if row[0] == <int>BYTES])
        unpickler.parts = built
        return unpickler.load()

    cdef const char* spilled_data(self, bint readonly) except NULL:
        cdef Reference reference = self.references[self.sizes.spilled]
        cdef Mapping mapping = reference.expose(readonly, False)
        if mapping.device >= 0 or not is_inside(reference, 0, self.sizes.inline_size + self.sizes.body_size):
            raise StaleBuffer("this message has been overwritten")
        return <char*>mapping.address + reference.block().offset

    cdef list build(self, const char* data, bint readonly):
        cdef tuple row
        cdef int kind
        cdef Buffer buffer
        cdef list built = [], unfinished = None
        cdef dict storages = None
        for row in self.rows:
            kind = <int>row[0] & KIND_BITS
            if kind == REFERENCE:
                built.append(readonly if <Py_ssize_t>row[1] < 0 else self.references[row[1]])
                continue
            if <Py_ssize_t>row[1] < 0:
                array = self.rider(row, data, readonly and kind == NUMPY)
                built.append(array if kind == NUMPY else with_flags(interop_torch.from_numpy(array), row[0]))
                continue
            buffer = make_buffer(self.references[row[1]], row[2], row[3], row[4], row[5], readonly or row[6])
            if kind == TORCH:
                tensor, unfinished = unfinished_tensor(buffer), appended(unfinished, buffer)
                if row[7] is not None:
                    storages = {} if storages is None else storages
                    share_storage(tensor, buffer, row[7], storages)
                if <int>row[0] & SHARED_STORAGE:
                    tensor = tensors.with_shared_storage(tensor)
                built.append(with_flags(tensor, row[0]))
            elif kind == BUFFER or kind == NUMPY:
                built.append(buffer if kind == BUFFER else buffer.as_numpy())
            else:
                built.append(buffer.cupy() if kind == CUPY else memoryview(buffer.as_numpy()))
        for buffer in () if unfinished is None else unfinished:
            buffer._reference.expose(buffer.readonly)
        return built

    cdef rider(self, tuple row, const char* data, bint readonly):
        cdef uint64_t start = row[7][0], size = row[7][1]
        if size > INLINE_LIMIT or start > self.sizes.inline_size or start + size > self.sizes.inline_size:
            raise StaleBuffer("this message has been overwritten")
        copy = PyByteArray_FromStringAndSize(data + start, size)
        array = cnp.ndarray(row[2], look_up_dtype(row[3])[0], copy, row[4], row[5])
        if readonly:
            cnp.PyArray_CLEARFLAGS(array, cnp.NPY_ARRAY_WRITEABLE)
        return array

    @property
    def message(self):
        """The name of the message that `read_message` has read."""
        return self.owner.name

    def form(self):
        """All but the blocks, as `parcel_of` takes it."""
        cdef Payload* sizes = &self.sizes
        cdef bytes data = self.data[:sizes.inline_size + sizes.body_size] if sizes.spilled < 0 else b""
        return self.rows, data, sizes.inline_size, sizes.body_size, sizes.spilled

    def is_quick(self, bint readonly):
        """Whether `load` needs no mapping, no import and little time, once the fences have passed."""
        cdef int kind
        if self.sizes.inline_size + self.sizes.body_size >= 1 << 16 or len(self.rows) >= 256:
            return False
        for row in self.rows:
            kind = <int>row[0] & KIND_BITS
            if kind == TORCH and "torch" not in modules or kind == CUPY and "cupy" not in modules:
                return False
            if kind == REFERENCE and row[1] < 0:  # a `Shared`, whose arrays are not in this table
                return False
            if kind > REFERENCE and row[1] >= 0 and not self.references[row[1]].is_mapped(readonly or row[6]):
                return False
        return True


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
    if not sizes.table_size:
        contents.rows = []
    elif <uint8_t>table[0] == PICKLE_MARK:
        contents.rows = loads(table[:sizes.table_size])
    else:
        contents.rows = read_table(table, sizes.table_size)
    if len(references) > FEW_REFERENCES:
        siblings = Siblings.__new__(Siblings)
        for reference in references:
            if reference.siblings is None:
                reference.siblings = siblings
                siblings.alive += 1
    return contents


def unpack(bytes payload not None, list references not None, bint readonly=False):
    return new_contents(payload, payload, len(payload), references).load(readonly)


cdef inline with_flags(tensor, int flags):
    if not flags & (PARAMETER | REQUIRES_GRAD):
        return tensor
    load_torch()
    cls = torch.nn.Parameter if flags & PARAMETER else torch.Tensor
    return torch.Tensor._make_subclass(cls, tensor, flags & REQUIRES_GRAD != 0)


# Tensors that name the same range of a block as their storage get one.
cdef int share_storage(tensor, Buffer buffer, tuple extent, dict storages) except -1:
    key = buffer._reference, extent, buffer.readonly
    if key not in storages:
        whole = make_buffer(buffer._reference, extent[1], "uint8", extent[0], None, buffer.readonly)
        storages[key] = unfinished_tensor(whole).untyped_storage()
    offset, misaligned = divmod(buffer._offset - extent[0], buffer.dtype.itemsize)
    if not misaligned:
        tensor.set_(storages[key], offset, buffer.shape, tensor.stride())
    return 0
