"""What queues, topics and services have in common: a name, settings, and travelling in a pickle."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ipcmem import protocol
from ipcmem.client.channels.channel import MAX_SIZE, Channel
from ipcmem.client.memory.base_pool import info_of
from ipcmem.client.memory.pool import Pool
from ipcmem.client.references.reference import Reference
from ipcmem.client.session.session import Made, Session
from ipcmem.errors import SettingsConflict
from ipcmem.settings.checks import check_count, check_same

C = TypeVar("C", bound=Channel)


class Named(Generic[C]):
    _space: protocol.Space
    _native: type[C]

    def __init__(self, reference: Reference, name: str | None, settings: protocol.ChannelSettings) -> None:
        label = f"a nameless {self._space}" if name is None else f'{self._space} "{name}"'
        self._name, self._settings = name, settings
        self._channel = self._native(reference, label, settings.pool, name is not None)

    @property
    def name(self) -> str | None:
        return self._name

    def _unbind(self) -> None:
        session: Session = self._channel.session
        session.collect()  # so that a claim which has ended does not count as discarded
        session.link.call(protocol.DeleteChannel(self._space, self._name, *self._channel.reference.name))

    def __reduce__(self) -> Any:
        return type(self), (self._channel.reference, self._name, self._settings)

    def __repr__(self) -> str:
        return f"<ipcmem: {self._channel.label}>"


def settings_of(maxsize: int | None, max_deliveries: int | None, pool: Pool | None) -> protocol.ChannelSettings:
    """Checks those that queues and services both take."""
    return protocol.ChannelSettings(
        None if maxsize is None else check_count(maxsize, "maxsize", MAX_SIZE),
        None if max_deliveries is None else check_count(max_deliveries, "max_deliveries", 10**9),
        None if pool is None else info_of(pool).id,
    )


def find_or_make(
    session: Session, space: protocol.Space, name: str | None, asked: protocol.ChannelSettings, make: Callable[[], Made]
) -> Made:
    """Raises unless the settings that were `asked` for agree with those of what exists."""
    reference, settings = session.find_or_make(space, name, make)
    if name is None:
        return reference, settings
    label = f'{space} "{name}"'
    for setting in ("maxsize", "max_deliveries", "overflow", "owned"):
        check_same(label, setting, getattr(settings, setting), getattr(asked, setting))
    if asked.pool not in (None, settings.pool):
        raise SettingsConflict(f"{label} exists with another pool: omit pool=, or use another name")
    if asked.dead_letter not in (None, settings.dead_letter):
        raise SettingsConflict(
            f"{label} exists with another dead_letter, or with one that has been deleted since: "
            "omit dead_letter=, or delete this queue too"
        )
    if asked.owned and not Channel(reference).is_ours:
        raise SettingsConflict(f"{label} is owned by another process: omit owned=, or use another name")
    return reference, settings
