"""The replies to requests that must take effect only once, for clients that ask a new server again."""

from collections import defaultdict
from typing import Any

import msgspec

from ipcmem.errors import ProtocolError
from ipcmem.protocol import LANES, Call
from ipcmem.server.state.saved import Member, Saved, SavedReply


class Replies:
    """A client has one call at a time in each lane, so only the last reply in a lane can be asked for again."""

    def __init__(self, saved: Saved) -> None:
        self._table = saved.replies
        self._keys: defaultdict[int, set[int]] = defaultdict(set)  # by client number
        for key in self._table:
            self._keys[key // LANES].add(key)

    def find(self, member: Member, call: Call[Any]) -> msgspec.Raw | None:
        kept = self._table.get(member.number * LANES + call.lane)
        if kept is None or kept.serial < call.serial or not call.serial:
            return None
        if kept.serial > call.serial:
            raise ProtocolError("the client has given this request up")
        return kept.value

    def keep(self, member: Member, call: Call[Any], value: object) -> None:
        """Call it in the same `with journal` block as the request's changes."""
        key = member.number * LANES + call.lane
        if member.died is None and (key not in self._table or self._table[key].serial < call.serial):
            self._table[key] = SavedReply(call.serial, msgspec.Raw(msgspec.msgpack.encode(value)))
            self._keys[member.number].add(key)

    def forget(self, member: Member) -> None:
        for key in self._keys.pop(member.number, ()):
            del self._table[key]
