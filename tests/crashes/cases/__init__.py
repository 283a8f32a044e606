"""The operations that crash_points.py interrupts, each with what the survivor must see."""

from tests.crashes.cases import buffers, calls, channels, datasets

CASES = [
    case
    for module in (buffers, channels, datasets, calls)
    for case in vars(module).values()
    if isinstance(case, type) and case.__module__ == module.__name__
]
