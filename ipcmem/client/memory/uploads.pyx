"""Copies from the host to a GPU at the bus's speed, also from memory that is not pinned.

The driver copies such memory through a pinned buffer on one core. Here several threads do that, each with two
pinned slots, so that it fills one while the GPU reads the other.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy
from posix.unistd cimport pread
from ipcmem.client.gpu.contexts cimport EVENT_DISABLE_TIMING, MAX_DEVICES, RELAXED_CAPTURE, contexts, cu, find_contexts
from ipcmem.client.gpu.contexts cimport PER_THREAD_STREAM, is_page_locked
from ipcmem.client.memory.copies cimport check_copy
from ipcmem.system.clib cimport private_add, pthread_join, pthread_t, start_thread

import contextlib
import os
from ipcmem.backing import memfd
from ipcmem.errors import IpcMemError
from ipcmem.system import driver, mapped_files

cdef enum:
    MOST_THREADS = 16
    SLOT_BYTES = 2 << 20
    WORTH_STAGING = 32 << 20
    WORTH_A_SEARCH = 256 << 20  # for the files behind the memory
    ROUND = 1024  # slotfuls between looks for a signal

cdef struct Slotful:
    uintptr_t target, source
    size_t size
    int fd  # of a file that has the same bytes, or -1
    size_t offset

cdef struct Round:
    const Slotful* slotfuls
    uint64_t count, taken
    void* context
    void* stream

cdef struct Worker:
    Round* round
    char* slots
    void** events  # each passes once the GPU has read its slot
    int turn, error
    pthread_t thread
    bint has_thread

# Kept for good, since unregistering them would wait for the GPU.
cdef char* all_slots = NULL
cdef size_t worker_count = 0
cdef void* events[MAX_DEVICES][2 * MOST_THREADS]
cdef bint is_in_use = False


cdef int stage(Worker* worker, const Slotful* slotful) noexcept nogil:
    cdef char* slot = worker.slots + worker.turn * SLOT_BYTES
    cdef void** event = worker.events + worker.turn
    cdef int error = cu.await_event(event[0]) if event[0] else cu.event_create(event, EVENT_DISABLE_TIMING)
    worker.turn ^= 1
    if error:
        return error
    if slotful.fd < 0 or <size_t>pread(slotful.fd, slot, slotful.size, slotful.offset) != slotful.size:
        memcpy(slot, <void*>slotful.source, slotful.size)
    return (
        cu.copy(slotful.target, <uintptr_t>slot, slotful.size, worker.round.stream)
        or cu.record_event(event[0], worker.round.stream)
    )


cdef void* work(void* argument) noexcept nogil:
    cdef Worker* worker = <Worker*>argument
    cdef int mode = RELAXED_CAPTURE
    cdef uint64_t index
    cdef void* popped
    worker.error = cu.push(worker.round.context)
    if worker.error:
        return NULL
    cu.exchange_capture_mode(&mode)
    while not worker.error:
        index = private_add(&worker.round.taken, 1)
        if index >= worker.round.count:
            break
        worker.error = stage(worker, worker.round.slotfuls + index)
    cu.exchange_capture_mode(&mode)
    cu.pop(&popped)
    return NULL


# The threads end before it returns, so neither Ctrl-C nor a fork can meet one. It does without any that do not start.
cdef int run_round(Worker* workers) noexcept nogil:
    cdef size_t i
    cdef int error
    for i in range(1, worker_count):
        workers[i].has_thread = not start_thread(&workers[i].thread, work, &workers[i])
    work(&workers[0])
    error = workers[0].error
    for i in range(1, worker_count):
        if workers[i].has_thread:
            pthread_join(workers[i].thread, NULL)
            error = error or workers[i].error
    return error


cdef bint has_slots(int gpu) except -1:
    global all_slots, worker_count
    if not all_slots:
        worker_count = min(len(os.sched_getaffinity(0)), MOST_THREADS)
        try:
            all_slots = <char*><uintptr_t>memfd.pinned_for_good(2 * worker_count * SLOT_BYTES, gpu)
        except (IpcMemError, OSError):
            return False
    return True


cdef int copy_staged(int gpu, void* stream, list ranges, list places) except -1:
    cdef uintptr_t target, source
    cdef size_t i, size, offset, part, count = 0
    cdef int fd, error
    cdef Round round = Round(NULL, 0, 0, contexts[gpu], stream)
    cdef Worker workers[MOST_THREADS]
    for _, _, size in ranges:
        count += (size + SLOT_BYTES - 1) // SLOT_BYTES
    cdef bytes room = PyBytes_FromStringAndSize(NULL, count * sizeof(Slotful))
    cdef Slotful* slotfuls = <Slotful*>PyBytes_AS_STRING(room)
    i = 0
    for (target, source, size), (fd, offset) in zip(ranges, places):
        while size:
            part = min(size, <size_t>SLOT_BYTES)
            slotfuls[i] = Slotful(target, source, part, fd, offset)
            target, source, offset, size, i = target + part, source + part, offset + part, size - part, i + 1
    for i in range(worker_count):
        workers[i] = Worker(&round, all_slots + 2 * i * SLOT_BYTES, &events[gpu][2 * i], 0, 0, 0, False)
    for i in range(0, count, ROUND):
        round.slotfuls, round.count, round.taken = slotfuls + i, min(count - i, <size_t>ROUND), 0
        with nogil:
            error = run_round(workers)
        check_copy(error)
        PyErr_CheckSignals()
    return 0


def upload(int gpu, uintptr_t stream, list ranges):
    """Copies each (target, source, size) after the stream's work, and waits for that.

    The driver copies in its own way if there are no slots to be had, or on the stream that each thread has to itself.
    """
    global is_in_use
    cdef bint has_taken = False
    cdef uintptr_t target, source
    cdef size_t size
    cdef int error
    cdef list direct = ranges, pageable = []
    with driver.context(gpu), contextlib.ExitStack() as files:
        try:
            find_contexts()
            if stream != PER_THREAD_STREAM and sum([each[2] for each in ranges]) >= WORTH_STAGING:
                pageable = [each for each in ranges if not is_page_locked(each[1])]
            size = sum([each[2] for each in pageable])
            if size >= WORTH_STAGING and not is_in_use:
                is_in_use = has_taken = True
                if has_slots(gpu):
                    places = [mapped_files.NOWHERE] * len(pageable)
                    if size >= WORTH_A_SEARCH:
                        places = mapped_files.places_of([each[1:] for each in pageable], files)
                    copy_staged(gpu, <void*>stream, pageable, places)
                    direct = list(set(ranges).difference(pageable))
            for target, source, size in direct:
                with nogil:
                    error = cu.copy(target, source, size, <void*>stream)
                check_copy(error)
        finally:  # after Ctrl-C the target is dropped, and its fence may not cover this stream
            with nogil:
                error = cu.await_stream(<void*>stream)
            is_in_use &= not has_taken
        check_copy(error)
