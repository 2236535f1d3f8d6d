"""The paths that `Context.ensure` takes as options. Their grammar is in `decklog.data.paths`."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from decklog.data.paths import Steps, parse_path


class Paths:
    """What the options say about one place in an object, and about the places below it."""

    __slots__ = ("deeper", "exact", "initial", "keep", "verbatim")

    def __init__(self, paths: Iterable[tuple[str, Steps]] = ()) -> None:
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
            if (step := steps[0]) == key or (step.wild and step.names(key))
        ]
        return Paths(matching) if matching else NO_PATHS

    def entry(self, value: Any, place: int | None = None) -> "Paths":
        """The same for a list entry, which a path may pick by its name, by a field or by its place."""
        matching = [(option, steps[1:]) for option, steps in self.deeper if steps[0].picks(value, place)]
        return Paths(matching) if matching else NO_PATHS


NO_PATHS = Paths()


def parse_paths(**options: Sequence[str]) -> Paths:
    """Each option is a sequence of paths, or one path."""
    if not any(options.values()) and "" not in options.values():
        return NO_PATHS
    return _parse(tuple((option, path) for option, paths in options.items() for path in as_tuple(paths)))


def as_tuple(given: Sequence[str]) -> tuple[str, ...]:
    """A bare string is one entry, and not a sequence of letters."""
    return (given,) if isinstance(given, str) else tuple(given)


@lru_cache(maxsize=1024)
def _parse(paths: tuple[tuple[str, str], ...]) -> Paths:
    return Paths((option, steps) for option, path in paths for steps in parse_path(path))
