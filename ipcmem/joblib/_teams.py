"""Keeps workers between calls, since starting them takes longer than most calls do."""

import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from joblib.externals.loky.backend import get_context
from joblib.externals.loky.process_executor import TerminatedWorkerError, _python_exit

from ipcmem.client.session.session import Session
from ipcmem.executors.team import Team
from ipcmem.executors.worker import Orders
from ipcmem.joblib._dialects import Results


@dataclass(frozen=True)
class Needs:
    session: Session
    size: int
    environment: dict[str, str]
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...] = field(compare=False)  # they may be arrays

    def is_like(self, other: "Needs") -> bool:
        return self == other and list(map(id, self.initargs)) == list(map(id, other.initargs))


_idle: dict[Team, tuple[Needs, threading.Timer]] = {}
os.register_at_fork(after_in_child=_idle.clear)


def borrow(needs: Needs) -> Team:
    """For one `Parallel` alone, so that its abort ends nobody else's tasks. Idle teams of another kind end."""
    for team in list(_idle):
        if (idle := _idle.pop(team, None)) is not None:
            idle[1].cancel()
            if team.is_open and needs.is_like(idle[0]):
                return team
            team.close()
    # loky's processes do not import the main module, and have their environment before they load any library.
    process = functools.partial(get_context("loky").Process, env=needs.environment)
    orders = Orders(needs.initializer, needs.initargs, None, Results(), _python_exit)  # ends a task's own loky
    team = Team(needs.session, process, needs.size, orders, "at once", in_flight=0, broken=TerminatedWorkerError)
    team.end_with(team)
    return team


def give_back(team: Team, needs: Needs, seconds: float) -> None:
    timer = threading.Timer(seconds, _dismiss, [team])
    timer.daemon, timer.name = True, "ipcmem-idle"
    if team.is_open:
        _idle[team] = needs, timer
        timer.start()


def _dismiss(team: Team) -> None:
    if (idle := _idle.pop(team, None)) is not None:
        idle[1].cancel()
        team.close()
