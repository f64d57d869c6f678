"""Takes a worker's log records to its parent's handlers, so that each shows once."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

_HandlerKind = tuple[str, str, str]  # Its logger, its class, and its file if it has one.


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def _chain(logger: logging.Logger) -> Iterator[logging.Logger]:
    """The loggers whose handlers get this one's records."""
    yield logger
    if logger.propagate and logger.parent is not None:
        yield from _chain(logger.parent)


def _is_forwarded(logger: logging.Logger) -> bool:
    """One that does not propagate, as torch's do not, looks after its own output."""
    return logging.root in _chain(logger)


def _handlers_for(logger: logging.Logger) -> list[logging.Handler]:
    return [handler for each in _chain(logger) for handler in each.handlers]


def _kind(logger: logging.Logger, handler: logging.Handler) -> _HandlerKind:
    return logger.name, type(handler).__qualname__, getattr(handler, "baseFilename", "")


def _is_console(handler: logging.Handler) -> bool:
    return getattr(handler, "stream", None) in (sys.stdout, sys.stderr)


def _plain(value: Any) -> object:
    """For an extra field. A scalar of torch's or NumPy's stays a number, since a format may need one."""
    return value.item() if getattr(value, "ndim", None) == 0 else str(value)


class LogSettings(NamedTuple):
    """How the parent's logging is set up, for a worker that is about to start."""

    levels: dict[str, int]
    disabled_up_to: int
    handlers: set[_HandlerKind]

    @classmethod
    def current(cls) -> LogSettings:
        levels = {each.name: each.level for each in _loggers() if each.level or each is logging.root}
        handlers = {_kind(logger, handler) for logger in _loggers() for handler in logger.handlers}
        return cls(levels, logging.root.manager.disable, handlers)


class RecordSender(logging.Handler):
    """Writes each record at once, as a line of JSON, so that a crash loses none."""

    def __init__(self, pipe: BinaryIO) -> None:
        super().__init__()
        self._pipe = pipe

    def install(self, settings: LogSettings) -> None:
        for name, level in settings.levels.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(settings.disabled_up_to)
        # Importing the program's script here has set up the same handlers as it did in the parent.
        for logger in filter(_is_forwarded, _loggers()):
            logger.handlers = [each for each in logger.handlers if _kind(logger, each) not in settings.handlers]
        usual = logging.Logger.callHandlers
        usual_config = logging.basicConfig

        def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
            if _is_forwarded(logger):
                self._handle_and_forward(logger, record)
            else:
                usual(logger, record)

        def basic_config(**options: Any) -> None:
            # `logging.info` and the like call it too, and would add a second way to the terminal.
            if sys._getframe(1).f_globals is not vars(logging):
                usual_config(**options)

        # Two of logging's functions are replaced. A handler on the root logger would be plainer, but would make the
        # worker's own `basicConfig` do nothing.
        logging.basicConfig = basic_config
        logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign,assignment]

    def _handle_and_forward(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        handlers = [each for each in _handlers_for(logger) if record.levelno >= each.level]
        for handler in handlers:
            handler.handle(record)
        try:
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            self.send({"record": fields, "is_shown": any(map(_is_console, handlers)), "has_handlers": bool(handlers)})
        except Exception:
            self.handleError(record)

    def send(self, message: dict[str, Any]) -> None:
        line = json.dumps(message, default=_plain, skipkeys=True).encode() + b"\n"
        assert self.lock is not None
        with self.lock, contextlib.suppress(BrokenPipeError):
            self._pipe.write(line)
            self._pipe.flush()


def deliver(worker: str, message: dict[str, Any]) -> None:
    """In the parent. A record that the worker has printed itself goes only to the handlers that do not print."""
    record = logging.makeLogRecord(message["record"])
    record.msg = f"[{worker}] {record.msg}"
    record.worker = worker
    logger = logging.getLogger(record.name)
    handlers = _handlers_for(logger)
    if not handlers and not message["has_handlers"] and logging.lastResort is not None:
        handlers = [logging.lastResort]
    if logger.disabled or not logger.filter(record):
        return
    for handler in handlers:
        if record.levelno >= handler.level and not (message["is_shown"] and _is_console(handler)):
            handler.handle(record)
