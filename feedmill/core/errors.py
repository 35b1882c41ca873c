"""Errors that need no traceback. Each is shown as its message alone, and sets the exit status."""

import importlib
from enum import IntEnum
from types import ModuleType


class ExitStatus(IntEnum):
    DONE = 0
    CHECK_FAILED = 1
    REFUSED = 2
    TRY_AGAIN = 3
    OUR_FAULT = 4
    INTERRUPTED = 130


class FeedmillError(Exception):
    """The message says where, what, and what to change."""

    exit_status = ExitStatus.REFUSED

    def __repr__(self) -> str:
        """Prefect logs this, which must not spell out a whole report."""
        return f"{type(self).__name__}({str(self)!r})"


class ConfigError(FeedmillError):
    """A setting is wrong."""


class InputError(FeedmillError):
    """The data is wrong, missing or forbidden."""


class StorageError(InputError):
    """Storage refused a request. This says nothing about the file's content, so no receipt may record it."""


class MissingFileError(StorageError):
    """A file does not exist."""


class AccountingError(FeedmillError):
    """The output is not what the finished work says that it must be."""

    exit_status = ExitStatus.OUR_FAULT

    def __str__(self) -> str:
        return f"{super().__str__()} Nothing was published. This is a fault in feedmill; please report it."


class NotReadyError(FeedmillError):
    """The same command may work later."""

    exit_status = ExitStatus.TRY_AGAIN


class BusyError(NotReadyError):
    """A live run holds a lock."""


class TransientStorageError(NotReadyError):
    """Storage failed in a way that usually passes. This is the only error that a task retries."""


def import_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{needed_for} needs {module}, which is not installed. "
            f"In feedmill's source folder, run: pip install '.[{extra}]'"
        ) from error


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(". ")


def describe_fault(error: Exception) -> str:
    return f"This is a fault in feedmill; please report it: {error!r}"
