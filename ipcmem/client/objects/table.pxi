# A parcel's table of parts, as bytes.

# A pipeline's items are mostly alike, so the last small table is kept in both forms. Nobody changes a list of rows.
cdef list last_rows = None
cdef bytes last_table = b""


cdef inline void remember_table(list rows, bytes table) noexcept:
    global last_rows, last_table
    if len(table) <= INLINE_LIMIT:
        last_rows, last_table = rows, table


cdef bytes written_table(list rows):
    cdef bytes table = last_table
    if rows != last_rows:
        table = padded_table(PyMarshal_WriteObjectToString(rows, MARSHAL_VERSION))
        remember_table(rows, table)
    return table


cdef list read_table(const char* table, size_t size):
    if size == <size_t>len(last_table) and not memcmp(table, <char*>last_table, size):
        return last_rows
    cdef bytes copy = table[:size]
    cdef list rows = PyMarshal_ReadObjectFromString(copy, size)
    remember_table(rows, copy)
    return rows


# The arrays that ride in a message are aligned, since a reader may view them there.
cdef inline uint64_t padded(uint64_t size) noexcept:
    return (size + ELEMENT_ALIGNMENT - 1) // ELEMENT_ALIGNMENT * ELEMENT_ALIGNMENT


cdef bytes padded_table(bytes table):
    return table.ljust(padded(sizeof(Message) + len(table)) - sizeof(Message), b"\0")
