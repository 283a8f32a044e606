"""Packed elements and caches."""

from tests.client.datasets.sources import Patterns, indices_of
from tests.crashes.cases.base import Case
from tests.support import KiB, MiB


class Pack(Case):
    def set_up(self):
        self.client.store["rows"] = self.client.pack(Patterns(2))

    def act(self, say):
        self.client.store["rows"] = self.client.pack([*self.client.store["rows"], Patterns(3)[2]])
        say("stored")

    def meanwhile(self):
        assert indices_of(self.client.store["rows"]) in ([0, 1], [0, 1, 2])

    def check(self, said, killed):
        assert indices_of(self.client.store.pop("rows")) in [[0, 1, 2]] + [[0, 1]] * (not said)


class Miss(Case):
    """The survivor stores the very sample that the victim is storing, or one that needs the same nodes of the index."""

    victims, survivors = [0, 1, 70, 4500, 0], [1, 71, 4999, 2]

    def set_up(self):
        self.source = Patterns(5000, 600 * KiB)  # so that both give the cache pages
        self.samples = self.client.cache(self.source, 8 * MiB)

    def read(self, indices):
        assert indices_of(self.samples[indices]) == indices

    def act(self, say):
        self.read(self.victims)

    def meanwhile(self):
        self.read(self.survivors)

    def check(self, said, killed):
        self.source.asked.clear()
        self.read(self.survivors + self.victims * 2)
        assert set(self.source.asked) <= set(self.victims if killed else ()), "a stored sample was lost"
        assert len(set(self.source.asked)) == len(self.source.asked) and 7 - killed <= self.samples.stats().items <= 7


class MissDuringDeletion(Miss):
    def meanwhile(self):
        self.read(self.survivors)
        self.samples.delete()

    def check(self, said, killed):
        self.read(self.survivors + self.victims)


class OpenCache(Case):
    """Both make the same name, while an earlier cache of that size is on its way back."""

    def set_up(self):
        assert self.client.cache(["earlier"] * 3, MiB)[0]

    def open(self):
        samples = self.client.cache(Patterns(3), MiB, name="samples")
        assert indices_of(samples) == [0, 1, 2]
        return samples

    def act(self, say):
        self.open()

    def meanwhile(self):
        self.samples = self.open()

    def check(self, said, killed):
        hits = self.samples.stats().hits
        assert self.open().stats().hits == self.samples.stats().hits == hits + 3
        self.samples.delete()
