"""The errors of a call, and their way from the server to the caller. Each says what has failed, and where."""

import pickle
import traceback
from collections.abc import Sequence
from typing import Any

from ipcmem.client.calls import room
from ipcmem.client.objects.parcel import Parcel
from ipcmem.client.objects.shared import unpack as unpack_payload
from ipcmem.client.references.base_session import BaseSession
from ipcmem.client.references.reference import Reference

UNSENDABLE = "This call's {} could not be pickled and sent."


class _RemoteTraceback(Exception):
    def __init__(self, tb: str) -> None:
        super().__init__(tb)
        self.tb = tb


def too_late(label: str, timeout: float | None) -> TimeoutError:
    return TimeoutError(f"{label} did not answer within {timeout} s")


def unsendable(error: BaseException, what: str) -> BaseException:
    error.add_note(UNSENDABLE.format(what))
    return error


def unloadable(error: BaseException, what: str) -> BaseException:
    """A pickle that exits must not end the program that asks for the result."""
    if not isinstance(error, Exception | KeyboardInterrupt):
        error, cause = pickle.UnpicklingError(f"a pickle raised {error!r}"), error
        error.__cause__ = cause
    error.add_note(f"This call's {what} could not be loaded by the process that received it.")
    return error


def check_batch(results: Any, count: int) -> list[Any]:
    """An array will do for a list of its rows."""
    if isinstance(results, str | bytes) or not (isinstance(results, Sequence) or hasattr(results, "__dlpack__")):
        raise TypeError(f"with batch=, the function must return a list, not {type(results).__name__}")
    listed = list(results)
    if len(listed) != count:
        raise ValueError(f"the function returned {len(listed)} result(s) for a batch of {count}")
    return listed


def pack(session: BaseSession, error: BaseException, dialect: object) -> tuple[str, bytes, list[Reference]]:
    """The traceback stays outside the exception's pickle, so that it arrives even if that cannot be loaded."""

    def packed(sent: BaseException) -> tuple[bytes, list[Reference]]:
        room.place_now(parcel := Parcel(session, sent, dialect=dialect))
        return parcel.payload(), parcel.references

    text = "".join(traceback.format_exception(error))
    try:
        return text, *packed(error)
    except Exception as trouble:
        try:
            return text, *packed(unsendable(trouble, "exception"))
        except Exception:
            return text, *packed(unsendable(pickle.PicklingError(type(trouble).__name__), "exception"))


def unpack(text: str, payload: bytes, references: list[Reference]) -> BaseException:
    try:
        error = unpack_payload(payload, references)
        if not isinstance(error, BaseException):
            raise pickle.UnpicklingError(f"an exception's pickle gave a {type(error).__name__}")
    except Exception as trouble:
        error = unloadable(trouble, "exception")
    error.__cause__ = _RemoteTraceback(f'\n"""\n{text}"""')
    return error
