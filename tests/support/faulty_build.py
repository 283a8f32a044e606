"""A build of the native core with crash points, and with bugs that a test can switch on."""

import contextlib
import ctypes
import fcntl
import importlib
import re
import shutil
import sys

from tests.support import ROOT, run

# By the value of $IPCMEM_BUG that plants it: a step as it is, and as this build has it.
BUGS = {
    "record after count": (
        """\
        write_record(t, record, HELD, index)
        generation[0] = generation_of(word) + 1
        if cas(&block.word, word, generation[0] << GENERATION_SHIFT | 1):
""",
        """\
        if not planted(b"record after count"):
            write_record(t, record, HELD, index)
        generation[0] = generation_of(word) + 1
        if cas(&block.word, word, generation[0] << GENERATION_SHIFT | 1):
            if planted(b"record after count"):
                write_record(t, record, HELD, index)
""",
    ),
    "missing drop": (
        "    subtract_one(t, word & BLOCK_MASK, generation)\n",
        '    if not planted(b"missing drop"):\n        subtract_one(t, word & BLOCK_MASK, generation)\n',
    ),
    "double drop": (
        "    subtract_one(t, message_of(cell), generation)\n    announce_empty(t, queue)\n",
        """\
    subtract_one(t, message_of(cell), generation)
    if planted(b"double drop"):
        subtract_one(t, message_of(cell), generation)
    announce_empty(t, queue)
""",
    ),
}
SWITCH = """\
cdef extern from *:
    '''
    #define planted(bug) (getenv("IPCMEM_BUG") && !strcmp(getenv("IPCMEM_BUG"), bug))
    '''
    bint planted(const char*) nogil
"""


def _reuse_translations(directory):
    """Cython translates again only the modules that call a step with a bug, or have changed since the last build."""
    if (ROOT / "build/cython").exists():
        shutil.copytree(ROOT / "build/cython", directory / "build/cython")
    for steps in (directory / "ipcmem/ledger").glob("*.pxd"):
        shutil.copystat(ROOT / steps.relative_to(directory), steps)
    for source in (directory / "ipcmem").rglob("*.pyx"):
        if re.search(r"_?steps cimport .*\b(allocate|void_ticket|acknowledge)\b", source.read_text()):
            source.touch()


def make(directory):
    """Only the first of xdist's workers builds. The others wait for it."""
    with open(f"{directory}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (directory / "done").exists():
            return
        shutil.copytree(ROOT / "ipcmem", directory / "ipcmem", ignore=shutil.ignore_patterns("*.so"))
        shutil.copy(ROOT / "setup.py", directory)
        files = [directory / "ipcmem/ledger" / name for name in ("steps.pxd", "queue_steps.pxd")]
        for right, wrong in BUGS.values():
            (steps,) = (file for file in files if right in file.read_text())
            steps.write_text(steps.read_text().replace(right, wrong))
        for file in files:
            file.write_text(SWITCH + file.read_text())
        _reuse_translations(directory)
        env = {"CFLAGS": "-O0 -g0 -DIPCMEM_CRASH_POINTS"}
        run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=directory, env=env, timeout=300)
        (directory / "done").touch()


def crash_pointers(package):
    """Of those native modules that have one."""
    for source in (ROOT / "ipcmem").rglob("*.pyx"):
        if (name := ".".join(source.relative_to(ROOT).with_suffix("").parts)).startswith(package):
            with contextlib.suppress(ValueError):
                yield ctypes.c_void_p.in_dll(ctypes.CDLL(importlib.import_module(name).__file__), "ipcmem_crash")


def countdown_for(package):
    """A pid, a signal and a number of steps, which all its modules count down together."""
    crash = (ctypes.c_int * 3)()
    for pointer in crash_pointers(package):
        pointer.value = ctypes.addressof(crash)
    return crash
