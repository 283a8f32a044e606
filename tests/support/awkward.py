"""Objects that cannot make the journey, and functions that return or raise them."""

import os
import signal
import sys
import threading
import traceback

from tests.support import Loads


class NeedsTwo(Exception):
    """Its pickle has only one argument."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class ExitsWhenPickled:
    def __reduce__(self):
        sys.exit(1)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def raise_it(error):
    raise error


def same(obj):
    return obj


TROUBLES = {
    "an unpicklable result": threading.Lock,
    "an unloadable result": lambda: Loads(int, "x"),
    "a result that exits as it is loaded": lambda: Loads(sys.exit, 1),
    "an unpicklable exception": lambda: raise_it(KeyError("the first words", threading.Lock())),
    "an unloadable exception": lambda: raise_it(NeedsTwo("the first words", 2)),
}
# The error that the caller gets, and words of its report.
OUTCOMES = {
    "an unpicklable result": ("TypeError", "result could not be pickled"),
    "an unloadable result": ("ValueError", "result could not be loaded"),
    "a result that exits as it is loaded": ("UnpicklingError", "result could not be loaded"),
    "an unpicklable exception": ("TypeError", "exception could not be pickled", "the first words"),
    "an unloadable exception": ("TypeError", "exception could not be loaded", "the first words"),
}


def make_trouble(name):
    return TROUBLES[name]() if name in TROUBLES else name


def assert_reports(error, kind, *words):
    report = "".join(traceback.format_exception(error))
    assert type(error).__name__ == kind and all(word in report for word in words), report
