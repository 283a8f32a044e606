"""Which daemon has which version of a broadcast name, and who sends it to whom. It does no I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias
from uuid import UUID, uuid4

from ipcmem.protocol import PoolSettings, Stamp
from ipcmem.ray._places import Location, Site

Nodes: TypeAlias = Mapping[str, Site | None]  # the live ones, each with its daemon if that is known


@dataclass(frozen=True)
class Edition:
    stamp: Stamp
    homes: list[PoolSettings]  # of its blocks
    nbytes: int

    @property
    def version(self) -> int:
        return self.stamp.version


@dataclass(frozen=True)
class Holding:
    edition: Edition
    location: Location
    stored_as: int  # higher than the edition's version in a daemon that had counted further


@dataclass
class Spread:
    """A daemon is given each version once, so one that deletes the name does not get it back."""

    series: UUID = field(default_factory=uuid4)  # a daemon may have the name from an earlier cluster
    last: int = 0  # the highest version that any daemon has for the name, or is about to get
    given: dict[bytes, int] = field(default_factory=dict)  # by daemon
    holdings: dict[bytes, Holding] = field(default_factory=dict)  # of those that may still have it

    def record(self, holding: Holding, nodes: Nodes) -> None:
        identity, version = holding.location.site.identity, holding.edition.version
        self.last = max(self.last, holding.stored_as)
        if version >= self.given.get(identity, 0):
            self.given[identity], self.holdings[identity] = version, holding
        known = {site.identity for site in nodes.values() if site}
        for other, theirs in list(self.given.items()):
            if theirs < version and other not in known:  # so that nodes which come and go leave nothing behind
                del self.given[other]
                self.holdings.pop(other, None)

    def forget(self, holding: Holding) -> None:
        """Its daemon has stopped, or has deleted or replaced the value."""
        identity = holding.location.site.identity
        if identity in self.holdings and self.holdings[identity].location.message == holding.location.message:
            del self.holdings[identity]

    def sources(self, nodes: Nodes) -> list[Holding]:
        """The holdings of the newest version that a live node can reach. A node that returns has a new id."""
        sites = {site.identity: site for site in nodes.values() if site}
        reached = [
            replace(held, location=replace(held.location, site=sites.get(identity, held.location.site)))
            for identity, held in self.holdings.items()
            if identity in sites or held.location.site.node in nodes
        ]
        newest = max((held.edition.version for held in reached), default=0)
        return [held for held in reached if held.edition.version == newest]

    def newest(self, nodes: Nodes) -> int:
        """Within reach, or 0."""
        return max((held.edition.version for held in self.sources(nodes)), default=0)

    def lagging(self, version: int, nodes: Nodes) -> list[str]:
        return [node for node, site in nodes.items() if not site or self.given.get(site.identity, 0) < version]

    def pairs(self, nodes: Nodes, sending: Collection[bytes], excused: Collection[bytes]) -> list[tuple[Holding, Site]]:
        """The transfers to start. A daemon sends to one other at a time, so the holders double with each round."""
        sources = self.sources(nodes)
        behind = [nodes[node] for node in self.lagging(sources[0].edition.version, nodes)] if sources else []
        targets = {site.identity: site for site in behind if site and site.identity not in excused}
        free = [held for held in sources if held.location.site.identity not in sending]
        return list(zip(free, targets.values(), strict=False))
