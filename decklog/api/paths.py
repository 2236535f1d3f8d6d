"""The paths that `Context.ensure` takes as `exact`, `keep` and `initial`."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from decklog.errors import DecklogError

_FIELD, _KEY = r"[^.\[\]\s]+", r"\[[^\[\]]*\]"
_PATH = re.compile(rf"{_FIELD}(\.{_FIELD}|{_KEY})*")
_STEP = re.compile(f"{_KEY}|{_FIELD}")


class Paths:
    """What the three options say about one place in an object, and about the places below it."""

    __slots__ = ("deeper", "exact", "initial", "keep")

    def __init__(self, paths: Iterable[tuple[str, tuple[str, ...]]] = ()) -> None:
        paths = list(paths)
        here = {option for option, steps in paths if not steps}
        self.exact, self.keep, self.initial = "exact" in here, "keep" in here, "initial" in here
        self.deeper = [(option, steps) for option, steps in paths if steps]

    def below(self, key: str) -> "Paths":
        """The same for a field, a map key, or the list entry of that name."""
        matching = [
            (option, steps[1:])
            for option, steps in self.deeper
            if steps[0] == key or (steps[0].endswith("*") and key.startswith(steps[0][:-1]))
        ]
        return Paths(matching) if matching else NO_PATHS


NO_PATHS = Paths()


def parse_paths(exact: Sequence[str], keep: Sequence[str], initial: Sequence[str]) -> Paths:
    """Each option is a sequence of paths, or one path."""
    return _parse(*((paths,) if isinstance(paths, str) else tuple(paths) for paths in (exact, keep, initial)))


@lru_cache(maxsize=1024)
def _parse(exact: tuple[str, ...], keep: tuple[str, ...], initial: tuple[str, ...]) -> Paths:
    options = {"exact": exact, "keep": keep, "initial": initial}
    return Paths((option, _steps(path)) for option, paths in options.items() for path in paths)


def _steps(path: str) -> tuple[str, ...]:
    if not _PATH.fullmatch(path):
        raise DecklogError(
            f"{path!r} is not a path: write one like spec.ports[*].name or metadata.labels[example.com/key]"
        )
    return tuple(step.strip("[]'\"") or "*" for step in _STEP.findall(path))
