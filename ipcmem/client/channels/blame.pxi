# Whose fault an error is that comes between taking an item and handing it over.

cdef extern from "Python.h":
    enum: CO_OPTIMIZED
    PyObject* PyErr_GetHandledException()

cdef enum Blame:
    RECEIVER  # its trouble will pass
    UNCLEAR
    CONTENTS

cdef enum:
    SPARE_DESCRIPTORS = 3
    SPARE_BYTES = 16 << 20


cdef inline being_handled():
    cdef PyObject* found = PyErr_GetHandledException()
    error = <object>found if found else None
    Py_XDECREF(found)
    return error


cdef code_of(handler):
    handler = getattr(handler, "func", handler)  # of a partial
    return getattr(handler, "__code__", None) or getattr(getattr(handler, "__call__", None), "__code__", None)


# A handler may have uninstalled itself. But Python passes it the frame that it interrupts, which is also its caller.
cdef bint comes_from_signal_handler(error) except -1:
    installed = [code_of(getsignal(number)) for number in range(1, SIGNAL_COUNT)]
    traceback = error.__traceback__
    while traceback is not None:
        frame, traceback = traceback.tb_frame, traceback.tb_next
        if frame.f_code in installed:
            return True
        if frame.f_back is None or not frame.f_code.co_flags & CO_OPTIMIZED:
            continue
        count = frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount + 1  # and *args
        for name in frame.f_code.co_varnames[:count]:
            value = frame.f_locals.get(name)
            if value is frame.f_back or (type(value) is tuple and value and value[-1] is frame.f_back):
                return True
    return False


cdef bint is_short_of_descriptors() except -1:
    try:
        require_spare(SPARE_DESCRIPTORS)
    except OSError:
        return True
    return False


cdef bint is_short_of_memory(size_t size) noexcept:
    cdef void* trial = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    return trial == MAP_FAILED or munmap(trial, size) != 0


# Libraries report a shortage in words of their own, or wrap the error, so look at the process and at the causes too.
# `raised_before` is what the caller was handling, which is no cause.
cdef Blame blame_for(error, Contents contents, raised_before) except *:
    cdef bint lacks_memory = False, is_unpickling = contents is not None and contents.unpickling
    cdef bint is_an_exit = not isinstance(error, Exception)  # the item's own code may ask for one, and so may a thread
    if isinstance(error, KeyboardInterrupt) or (is_an_exit and not is_unpickling):
        return RECEIVER
    for _ in range(16):
        if error is None or error is raised_before:
            break
        code = getattr(error, "errno", None) if isinstance(error, OSError) else None
        if code in (errno.EMFILE, errno.ENFILE) or isinstance(error, Unreachable) or comes_from_signal_handler(error):
            return RECEIVER
        if code == errno.ENOMEM or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            if hasattr(error, "while_mapping"):
                return RECEIVER
            lacks_memory = True
        error = error.__cause__ or error.__context__
    if lacks_memory and not is_unpickling:
        return RECEIVER
    if is_short_of_descriptors() or is_short_of_memory(SPARE_BYTES):
        return RECEIVER
    if not lacks_memory:
        return UNCLEAR if is_an_exit else CONTENTS
    return RECEIVER if is_short_of_memory(2 * contents.sizes.body_size + SPARE_BYTES) else UNCLEAR
