"""The paths that `Context.ensure` takes as options."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from decklog.errors import DecklogError

_FIELD, _KEY = r"[^.\[\]\s]+", r"\[[^\[\]]*\]"
_PATH = re.compile(rf"{_FIELD}(\.{_FIELD}|{_KEY})*")
_STEP = re.compile(f"{_KEY}|{_FIELD}")


class Paths:
    """What the options say about one place in an object, and about the places below it."""

    __slots__ = ("deeper", "exact", "initial", "keep", "verbatim")

    def __init__(self, paths: Iterable[tuple[str, tuple[str, ...]]] = ()) -> None:
        paths = list(paths)
        here = {option for option, steps in paths if not steps}
        self.exact, self.keep, self.initial = "exact" in here, "keep" in here, "initial" in here
        self.verbatim = "verbatim" in here
        self.deeper = [(option, steps) for option, steps in paths if steps]

    def below(self, key: str) -> "Paths":
        """The same for a field or map key."""
        if not self.deeper:
            return NO_PATHS
        matching = [
            (option, steps[1:])
            for option, steps in self.deeper
            if steps[0] == key or (steps[0].endswith("*") and key.startswith(steps[0][:-1]))
        ]
        return Paths(matching) if matching else NO_PATHS

    def entry(self, value: Any) -> "Paths":
        """The same for a list entry, which a path may pick by its name."""
        return self.below(str(value.get("name")) if isinstance(value, dict) else "")


NO_PATHS = Paths()


def parse_paths(**options: Sequence[str]) -> Paths:
    """Each option is a sequence of paths, or one path."""
    listed = {option: (paths,) if isinstance(paths, str) else paths for option, paths in options.items()}
    return _parse(tuple((option, path) for option, paths in listed.items() for path in paths))


@lru_cache(maxsize=1024)
def _parse(paths: tuple[tuple[str, str], ...]) -> Paths:
    return Paths((option, _steps(path)) for option, path in paths)


def _steps(path: str) -> tuple[str, ...]:
    if not _PATH.fullmatch(path):
        raise DecklogError(
            f"{path!r} is not a path: write one like spec.ports[*].name or metadata.labels[example.com/key]"
        )
    return tuple(step.strip("[]'\"") or "*" for step in _STEP.findall(path))
