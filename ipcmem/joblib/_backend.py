"""The backend that joblib calls. It has loky's meaning, and takes its options."""

import pickle
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib.externals.loky.backend.utils import kill_process_tree
from joblib.parallel import AutoBatchingMixin, FallbackToBackend, LokyBackend, ParallelBackendBase, SequentialBackend

from ipcmem.client.calls.failures import UNSENDABLE
from ipcmem.client.client import session_of_client
from ipcmem.executors.team import AFTER_SHUTDOWN, Team
from ipcmem.joblib import _teams
from ipcmem.joblib._dialects import WRITABLE, Tasks

_IDLE_SECONDS = 300


class IpcMemBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """The `Parallel`s under one `parallel_config` share it, and while they overlap they share its workers too."""

    supports_retrieve_callback = True
    supports_inner_max_num_threads = True
    effective_n_jobs = LokyBackend.effective_n_jobs
    _team: Team | None = None
    _users = 0

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        size: int = self.effective_n_jobs(n_jobs)
        if size == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        options = {**self.backend_kwargs, **options}
        mode, session = options.get("mmap_mode", "r"), session_of_client()
        if mode is not None and mode not in WRITABLE:
            raise ValueError(f"mmap_mode must be None, 'r', 'r+', 'w+' or 'c', not {mode!r}")
        self._dialect = Tasks(session, None if mode is None else options.get("max_nbytes"), WRITABLE.get(mode))
        self._idle_seconds = options.get("idle_worker_timeout") or _IDLE_SECONDS
        if self._team is None or not self._team.is_open:
            initializer = options.get("initializer"), tuple(options.get("initargs", ()))
            self._needs = _teams.Needs(session, size, self._prepare_worker_env(size), *initializer)
            self._borrow()
        self.parallel, self._users = parallel, self._users + 1
        return size

    def _borrow(self) -> None:
        self._team = _teams.borrow(self._needs)
        self._loan = weakref.finalize(self, self._team.close)  # joblib does not always call `terminate`

    def _end_loan(self) -> Team | None:
        team, self._team = self._team, None
        if team is not None:
            self._loan.detach()
        return team

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], object] | None = None) -> "Future[Any]":
        """joblib also calls this from a callback, where an error would leave it waiting for ever."""
        future: Future[Any]
        try:
            if self._team is None:
                raise AFTER_SHUTDOWN()
            future = self._team.submit(func, (), {}, self._dialect)
        except Exception as error:
            future = Future()
            future.set_exception(error)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: "Future[Any]") -> Any:
        if UNSENDABLE.format("request") in getattr(error := future.exception(), "__notes__", ()):
            raise pickle.PicklingError(f"Could not pickle the task to send it to the workers: {error}") from error
        return future.result()

    def stop_call(self) -> None:
        """The program may change its arrays before the next."""
        self._dialect.forget()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if team := self._end_loan():
            team.abort(kill_process_tree)
        if ensure_ready:
            self._borrow()

    def terminate(self) -> None:
        self._users = max(self._users - 1, 0)
        if not self._users and (team := self._end_loan()):
            _teams.give_back(team, self._needs, self._idle_seconds)
        self.reset_batch_stats()
