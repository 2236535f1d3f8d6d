"""Logs on standard error: lines for people on a terminal, JSON anywhere else."""

import logging
import sys

from pythonjsonlogger.msgspec import MsgspecFormatter

_COLOURS = {logging.DEBUG: "2", logging.INFO: "32", logging.WARNING: "33"}
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}


class _TerminalFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        about = " ".join(str(getattr(record, field, "")) for field in ("controller", "key", "id")).strip()
        # Messages quote cluster text, which must not move the cursor or forge a line.
        text = (f"[{about}] " if about else "") + record.message
        level = f"\x1b[{_COLOURS.get(record.levelno, '31')}m{record.levelname.lower():7}\x1b[0m"
        return f"{self.formatTime(record, '%H:%M:%S')} {level} {text.translate(_ESCAPES)}"


def configure_logs(level: str = "info") -> None:
    handler = logging.StreamHandler()
    fields = {"levelname": "level", "name": "logger"}
    json = MsgspecFormatter("%(levelname)s %(name)s %(message)s", rename_fields=fields, timestamp="time")
    handler.setFormatter(_TerminalFormatter() if sys.stderr.isatty() else json)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("decklog").setLevel(level.upper())
