/* Every access to a shared word goes through this file. All are sequentially consistent, on Arm too. */
#pragma once

#include <limits.h>
#include <linux/futex.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifdef IPCMEM_CRASH_POINTS
/* For tests: the process `pid` sends itself `signal` just before its shared write number `countdown`. */
#include <signal.h>
struct { int pid, signal, countdown; } *ipcmem_crash;
#define STEP() ((void)(ipcmem_crash && ipcmem_crash->pid == getpid() && !--ipcmem_crash->countdown \
    && raise(ipcmem_crash->signal)))
#else
#define STEP() ((void)0)
#endif

#define load_word(p) __atomic_load_n((p), __ATOMIC_SEQ_CST)
/* For a word that vouches for the plain reads before it. */
#define load_after_reads(p) (__atomic_thread_fence(__ATOMIC_ACQUIRE), load_word(p))
#define store(p, v) (STEP(), __atomic_store_n((p), (v), __ATOMIC_SEQ_CST))
/* A store that needs no barrier of its own: a later read-modify-write publishes it, or it may come late. */
#define publish(p, v) (STEP(), __atomic_store_n((p), (v), __ATOMIC_RELEASE))
#define cas(p, old, new) (STEP(), __sync_bool_compare_and_swap((p), (old), (new)))
#define fetch_add(p, v) (STEP(), __atomic_fetch_add((p), (v), __ATOMIC_SEQ_CST))
#define fetch_or(p, v) (STEP(), __atomic_fetch_or((p), (v), __ATOMIC_SEQ_CST))
#define fetch_and(p, v) (STEP(), __atomic_fetch_and((p), (v), __ATOMIC_SEQ_CST))

static inline void futex_wait(uint32_t *word, uint32_t expected, double seconds) {
    struct timespec timeout = {(time_t)seconds, (long)((seconds - (time_t)seconds) * 1e9)};
    syscall(SYS_futex, word, FUTEX_WAIT, expected, &timeout, NULL, 0);
}

static inline void futex_wake(uint32_t *word) {
    STEP();
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static inline uint64_t coarse_milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (uint64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}
