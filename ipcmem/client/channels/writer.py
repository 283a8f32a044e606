"""Writing to a queue or a topic."""

from collections.abc import Callable
from typing import Any, Self

from ipcmem import protocol
from ipcmem.client import native
from ipcmem.client.memory.pool import Pool, message_pool, pool_by_id
from ipcmem.client.session.session import Session
from ipcmem.errors import SettingsConflict
from ipcmem.settings.checks import check_same


class Writer(native.Channel):
    """What a queue and a topic have in common: a name, a pool for copies, and travelling in a pickle."""

    _space: protocol.Space

    def __init__(self, reference: native.Reference, name: str | None, settings: protocol.ChannelSettings) -> None:
        self._name, self._settings = name, settings
        self._session: Session = reference.session
        reference.wait(0)
        self._open(reference, message_pool(self._session))

    @classmethod
    def _attach(
        cls,
        session: Session,
        name: str | None,
        asked: protocol.ChannelSettings,
        create: Callable[[], tuple[native.Reference, protocol.ChannelSettings]],
    ) -> Self:
        """Of several processes that make the same name at once, one wins and the others attach."""
        if name is None:
            reference, settings = create()
            return cls(reference, None, settings)
        while (found := session.look_up(cls._space, name)) is None:
            reference, settings = create()
            session.link.call(protocol.Bind(cls._space, name, *reference.name, settings))
        reference, named = found
        label = f'{cls._space} "{name}"'
        for setting in ("maxsize", "max_deliveries", "overflow", "owned"):
            check_same(label, setting, getattr(named.settings, setting), getattr(asked, setting))
        if asked.pool not in (None, named.settings.pool):
            raise SettingsConflict(f"{label} exists with another pool: omit pool=, or use another name")
        if asked.dead_letter not in (None, named.settings.dead_letter):
            raise SettingsConflict(
                f"{label} exists with another dead_letter, or with one that has been deleted since: "
                "omit dead_letter=, or delete this queue too"
            )
        channel = cls(reference, name, named.settings)
        if asked.owned and not channel._is_ours:
            raise SettingsConflict(f"{label} is owned by another process: omit owned=, or use another name")
        return channel

    @property
    def name(self) -> str | None:
        return self._name

    def _label(self) -> str:
        return f"a nameless {self._space}" if self._name is None else f'{self._space} "{self._name}"'

    def _pool(self) -> Pool | None:
        return None if self._settings.pool is None else pool_by_id(self._session, self._settings.pool)

    def _unbind(self) -> None:
        self._session.collect()  # so that a claim which has ended does not count as discarded
        self._session.link.call(protocol.DeleteChannel(self._space, self._name, *self._reference.name))

    def __reduce__(self) -> Any:
        return type(self), (self._reference, self._name, self._settings)

    def __repr__(self) -> str:
        return f"<ipcmem: {self._label()}>"
