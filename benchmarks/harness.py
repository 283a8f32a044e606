"""Runs rivals in turn, round after round, between one pair of processes, and takes medians."""

import contextlib
import multiprocessing
import multiprocessing.connection
import statistics
import time
from dataclasses import dataclass

spawn = multiprocessing.get_context("spawn")
KiB, MiB, GiB = 2**10, 2**20, 2**30  # not ipcmem's, since `release` runs these files on another checkout
ROUNDS = 9
WARM_UP_ROUNDS = 4  # pools and caches grow, and each round sizes the next
ROUND_SECONDS = 0.12


def format_size(size):
    unit, name = next(each for each in ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB"), (1, "B")) if each[0] <= size)
    return f"{size / unit:g} {name}"


@dataclass
class Row:
    """One comparison. `ratio` is that of the medians, and meets the target if it lies within the bounds."""

    path: str
    ours: float
    peer: str
    theirs: float
    unit: str
    ratio: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self):
        return (self.at_least or 0) <= self.ratio <= (self.at_most or float("inf"))


class Way:
    """One way to hand a message over. Both processes get a copy, and `side` is 0 in one and 1 in the other."""

    in_flight = 8
    streams = True
    bounded = False  # the channel itself holds the sender back

    def open(self, side):
        """Sets `self.put` and `self.get`, or the subclass has such methods."""

    def make(self, number):
        raise NotImplementedError

    def check(self, message, number):
        raise NotImplementedError

    def settle(self):
        """Ends a round, inside the timing: finishes whatever is asynchronous."""


class OverMultiprocessing(Way):
    def __init__(self):
        self.queues = spawn.Queue(), spawn.Queue()

    def open(self, side):
        self.put, self.get = self.queues[side].put, self.queues[1 - side].get


def _hops(way, side, count, _credits):
    """Half a ping-pong, in microseconds."""
    put, get, make, check, clock = way.put, way.get, way.make, way.check, time.perf_counter
    times = []
    for number in range(count):
        if side == 0:
            started = clock()
            put(make(number))
            check(get(), number)
            times.append(clock() - started)
        else:
            check(get(), number)
            put(make(number))
    way.settle()
    return statistics.median(times) / 2 * 1e6 if times else None


def _stream(way, side, count, credits):
    """Messages per second, until the receiver has checked the last."""
    put, get, make, check, bounded = way.put, way.get, way.make, way.check, way.bounded
    started = time.perf_counter()
    for number in range(count):
        if side == 0:
            if not bounded and number >= way.in_flight:
                credits.acquire()
            put(make(number))
        else:
            check(get(), number)
            if not bounded and number < count - way.in_flight:
                credits.release()
    way.settle()
    if side == 1:
        put(make(0))
    else:
        check(get(), 0)
    way.settle()
    return count / (time.perf_counter() - started)


def _play(side, ways, barrier, credits, counts, results, turn):
    for way in ways.values():
        way.open(side)
    schedule = [(name, measure) for name in ways for measure in (_hops, _stream)[: 1 + ways[name].streams]]
    figures = {}
    for round_number in range(-WARM_UP_ROUNDS, ROUNDS):
        for slot, (name, measure) in enumerate(schedule):
            with contextlib.nullcontext() if side else turn:
                barrier.wait()
                count, started = counts[slot], time.perf_counter()
                figure = measure(ways[name], side, count, credits)
                seconds = time.perf_counter() - started
                barrier.wait()
            if side == 0 and round_number < 0:
                counts[slot] = max(40, int(count * ROUND_SECONDS / seconds))
            elif side == 0:
                figures.setdefault((name, measure is _stream), []).append(figure)
    if side == 0:
        results.put({key: statistics.median(values) for key, values in figures.items()})
    barrier.wait()


def join_all(processes):
    """Waits for them all, and ends the others if one fails."""
    running = {process.sentinel: process for process in processes}
    try:
        while running:
            for sentinel in multiprocessing.connection.wait(list(running)):
                process = running.pop(sentinel)
                process.join()
                if process.exitcode:
                    raise RuntimeError(f"a benchmark process ended with code {process.exitcode}")
    finally:
        for process in running.values():
            process.kill()


def contest(ways, turn=None):
    """By name: the median hop in microseconds, and the median streaming rate per second.

    Each measurement runs inside the context manager `turn`.
    """
    results = spawn.SimpleQueue()
    shared = ways, spawn.Barrier(2), spawn.Semaphore(0), spawn.RawArray("q", [60] * 2 * len(ways)), results
    players = [spawn.Process(target=_play, args=(side, *shared, turn or contextlib.nullcontext())) for side in (0, 1)]
    for player in players:
        player.start()
    join_all(players)
    figures = results.get()
    return tuple({name: figures.get((name, streaming)) for name in ways} for streaming in (False, True))


def interleave(rounds=ROUNDS, **rivals):
    """By name, the median of what each function returns, after one round to warm up."""
    figures = [{name: rival() for name, rival in rivals.items()} for _ in range(rounds + 1)][1:]
    return {name: statistics.median(figure[name] for figure in figures) for name in rivals}


def in_a_fresh_process(function, *arguments):
    """What the function puts into the queue that it gets as its last argument."""
    results = spawn.SimpleQueue()
    process = spawn.Process(target=function, args=(*arguments, results))
    process.start()
    join_all([process])
    return results.get()
