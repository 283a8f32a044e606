"""The daemon's state, as `ipcmem status` and `ipcmem ls` show it."""

import os
import time

from ipcmem import protocol as p
from ipcmem.server.keeper import Keeper
from ipcmem.server.names import Names
from ipcmem.server.pools import Pools
from ipcmem.server.roster import Roster
from ipcmem.server.saved import Saved


def status(keeper: Keeper, roster: Roster, pools: Pools, names: Names, saved: Saved, pid: int) -> p.Status:
    stats, holdings, listed, channels = pools.stats(), roster.holdings(), keeper.listed(), keeper.channels()
    topics = []
    for name, topic in names["topic"].items():
        found = [channels.pop(block) for block in keeper.subscribers(topic.block) if block in channels]
        topics.append(p.TopicStatus(name, [p.QueueStatus(None, *figures) for figures in found]))
    queue_names = {named.block: name for name, named in names["queue"].items()}
    return p.Status(
        pid=pid,
        server_pid=os.getpid(),
        restarts=saved.daemon.restarts,
        version=p.VERSION,
        uptime_seconds=time.monotonic() - saved.daemon.started,
        clients=sum(member.has_process for member in roster.living.values()),
        reaped_bytes=saved.counts.get("reaped bytes", 0),
        pools=[p.PoolStatus(info, stats[info.id], holdings.get(info.id, [])) for info in pools.registry],
        values=[
            p.ValueStatus(name, value.version, sum(size for _, size in listed.get(value.block, ())))
            for name, value in names["store"].items()
        ],
        queues=[p.QueueStatus(queue_names.get(block), *figures) for block, figures in channels.items()],
        topics=topics,
    )
