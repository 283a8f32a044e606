"""Who sends a broadcast to whom. It starts no Ray."""

from uuid import UUID

import pytest

pytest.importorskip("ray")

from ipcmem.protocol import Stamp
from ipcmem.ray._places import Location, Site
from ipcmem.ray._spread import Edition, Holding, Spread


def site(number, node=None):
    return Site(node or f"node {number}", b"daemon %d" % number, b"")


def cluster(*sites):
    return {each.node: each for each in sites}


def holding(where, version):
    return Holding(Edition(Stamp(UUID(int=0), version), [], 0), Location(where, (1, version)), version)


def targets(spread, nodes, sending=(), excused=()):
    return [(held.edition.version, target) for held, target in spread.pairs(nodes, sending, excused)]


def test_100_nodes_take_seven_rounds_and_one_transfer_each():
    spread, nodes, rounds = Spread(), cluster(*map(site, range(100))), []
    spread.record(holding(site(0), 1), nodes)
    while pairs := spread.pairs(nodes, (), ()):
        assert len({held.location.site for held, _ in pairs}) == len(pairs)
        rounds.append(len(pairs))
        for _, target in pairs:
            spread.record(holding(target, 1), nodes)
    assert rounds == [1, 2, 4, 8, 16, 32, 36] and not spread.lagging(1, nodes)


def test_a_busy_sender_and_an_excused_target_are_passed_over():
    spread, nodes = Spread(), cluster(*map(site, range(3)))
    spread.record(holding(site(0), 1), nodes)
    assert targets(spread, nodes, sending=[site(0).identity]) == []
    assert targets(spread, nodes, excused=[site(1).identity]) == [(1, site(2))]


def test_two_nodes_that_share_a_daemon_get_one_transfer():
    spread, nodes = Spread(), cluster(site(0), site(1), site(2), site(2, "twin"))
    for number in (0, 1):
        spread.record(holding(site(number), 1), nodes)
    ((_, target),) = targets(spread, nodes)
    spread.record(holding(target, 1), nodes)
    assert not spread.lagging(1, nodes)


def test_a_newcomer_gets_the_newest_version_that_is_within_reach():
    spread, nodes = Spread(), cluster(site(0), site(1))
    spread.record(holding(site(1), 1), nodes)
    spread.record(holding(site(0), 2), nodes)
    assert targets(spread, cluster(site(1), site(2))) == [(1, site(2))]
    returned = site(0, "its new id")
    ((held, target),) = spread.pairs(cluster(returned, site(1)), (), ())
    assert (held.edition.version, held.location.site, target) == (2, returned, site(1))


def test_late_news_of_an_old_version_changes_nothing():
    spread, nodes = Spread(), cluster(site(0), site(1))
    spread.record(holding(site(0), 2), nodes)
    spread.record(holding(site(0), 1), nodes)
    spread.forget(holding(site(0), 1))
    assert targets(spread, nodes) == [(2, site(1))]


def test_nodes_that_come_and_go_leave_nothing_behind():
    spread = Spread()
    for version in range(1, 50):
        nodes = cluster(site(0), site(version))
        for each in nodes.values():
            spread.record(holding(each, version), nodes)
    assert len(spread.given) == len(spread.holdings) == 2
