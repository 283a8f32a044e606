"""What a new server reads: the journal, wherever a death has cut it short, and the ledger."""

import contextlib
import os
import random

import pytest

from ipcmem.server.state import journal
from ipcmem.system import linux
from tests.server.simulation import Simulation, traces
from tests.support import KiB


@pytest.fixture
def files():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(open(linux.memfd("journal"))).fileno() for _ in range(2)]


def contents(files):
    return [os.pread(fd, os.fstat(fd).st_size, 0) for fd in files]


def replayed(contents):
    again = journal.Journal(contents)
    return [dict(again.table(name, int, str)) for name in "ab"]


@pytest.mark.parametrize("part", [2, 100])
def test_a_death_in_any_write_leaves_the_state_before_it_or_the_one_after(files, monkeypatch, part):
    monkeypatch.setattr(journal, "_PART", part)
    rng, saving, write, seen = random.Random(1), journal.Journal(), os.pwrite, []
    tables = [saving.table(name, int, str) for name in "ab"]
    monkeypatch.setattr(journal, "_SLACK_BYTES", 100)
    saving.write_to(files)

    def write_a_little(fd, data, offset):
        seen.append(replayed(contents(files)))
        return write(fd, data[:5], offset)

    monkeypatch.setattr(journal.os, "pwrite", write_a_little)
    for number in range(150):
        before = [dict(table) for table in tables]
        with saving:
            for table in tables:
                if (key := rng.randrange(6)) in table and rng.random() < 0.5:
                    del table[key]
                else:
                    table[key] = str(number)
        assert seen[0] == before and all(state in (before, tables) for state in seen)
        assert replayed(contents(files)) == tables and sum(map(len, contents(files))) < KiB
        seen.clear()


def test_an_effect_waits_until_the_outermost_block_is_saved(files):
    saving, seen = journal.Journal(), []
    table = saving.table("a", int, str)
    saving.write_to(files)
    with pytest.raises(ZeroDivisionError), saving:
        with saving:
            saving.after(lambda: seen.append(replayed(contents(files))[0]))
            table[1] = "first"
        table[2] = "second"
        raise ZeroDivisionError
    assert seen == [{1: "first", 2: "second"}]


def test_a_table_that_this_release_cannot_read_is_refused():
    saving = journal.Journal()
    saving.table("a", int, float)[1] = 0.5
    with pytest.raises(journal.CannotTakeOver, match="cannot read the daemon's a"):
        replayed([saving.snapshot()])


def books(simulation):
    return {
        number: (segment.size, segment.space._ends, +segment._counts, segment.survey(simulation.now, float("inf"))[:2])
        for number, segment in simulation.arena.segments.items()
    }


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("trace", ["random and many", "four orders of magnitude", "a long tail"])
def test_a_new_server_finds_the_same_blocks_and_gaps_in_the_ledger(trace, holes):
    sizes, depth = traces(600)[trace]
    simulation = Simulation(holes=holes)
    for number, _ in enumerate(simulation.replay(sizes, depth)):
        if number % 25 == 0:
            for segment in simulation.arena.segments.values():
                segment.cut(simulation.now, simulation.now)
            before = books(simulation)
            simulation.take_over()
            assert books(simulation) == before
    assert simulation.arena.history.varies


def test_a_large_journal_is_copied_in_parts_and_keeps_its_order(files, monkeypatch):
    saving, write, sizes = journal.Journal(), os.pwrite, []
    table = saving.table("a", int, str)
    monkeypatch.setattr(journal, "_PART", 10)
    monkeypatch.setattr(journal, "_SLACK_BYTES", 0)
    table.update(dict.fromkeys(range(200), "first"))
    saving.write_to(files)
    monkeypatch.setattr(journal.os, "pwrite", lambda fd, data, at: sizes.append(len(data)) or write(fd, data, at))
    rng = random.Random(2)
    for number in range(1500):
        if (key := rng.randrange(250)) in table and number % 4 == 0:
            del table[key]
        else:
            table[key] = str(number)
        assert list(replayed(contents(files))[0].items()) == list(table.items())
    assert saving._turn > 3 and max(sizes) < len(saving.snapshot()) // 2
