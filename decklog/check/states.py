"""Compares what two runs left in the cluster, apart from what must differ: uids, times and versions.

Whatever else differs between two clean runs, such as a generated name or an allocated address, is left
out too. Of a Secret only the keys and the declared annotations are kept, so no value can reach a report.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from decklog.data.builtin import BOOKKEEPING_FIELDS
from decklog.data.redaction import MASK, masked_secret
from decklog.data.secret_annotations import Patterns
from decklog.replay.comparison import field_changes, show
from decklog.store.query.diff import FieldChange
from decklog.testing.cluster import Data
from decklog.testing.scratch import Objects, terminating

_UID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")
_BOOKKEEPING = (*BOOKKEEPING_FIELDS, "creationTimestamp", "uid")
_UNORDERED = ("conditions", "finalizers", "ownerReferences")


class Baseline:
    """The state that two clean runs agree on. Fields under the paths in `ignore` are not compared."""

    def __init__(
        self, first: Objects, second: Objects, ignore: Sequence[str], secret_annotations: Patterns
    ) -> None:
        self._secret_annotations = secret_annotations
        self._stable = first.keys() & second.keys()
        self._randomly_named = {kind for kind, _ in first.keys() ^ second.keys()}
        self._ignore = tuple(ignore)
        self._expected = self._comparable(first)
        again = self._comparable(second)
        self.unstable = {
            (name, change.path)
            for name in self._expected.keys() & again.keys()
            for change in self._changes(self._expected[name], again[name])
        }
        """The objects and fields that differed between the clean runs."""

    def differences(self, objects: Objects) -> Iterator[str]:
        """Each way in which the objects are not as after a clean run, whole objects first."""
        expected, found = self._expected, self._comparable(objects)
        yield from (f"{name} is missing" for name in sorted(expected.keys() - found.keys()))
        for name in sorted(found.keys() - expected.keys()):
            stuck = terminating(found[name])
            yield f"{name} is {'stuck terminating' if stuck else 'there'}, but not after a clean run"
        for name in sorted(expected.keys() & found.keys()):
            for change in self._changes(expected[name], found[name]):
                if (name, change.path) not in self.unstable:
                    yield f"{name}: {change.path} is {show(change.after)}, not {show(change.before)}"

    def _changes(self, old: Data, new: Data) -> list[FieldChange]:
        return field_changes(old, new, ignore=self._ignore) if old != new else []

    def _comparable(self, objects: Objects) -> dict[str, Data]:
        """By name. Objects with random names are numbered, in the order of their content."""
        aliases = {
            key.name: obj["metadata"].get("generateName", "") + "*"
            for (kind, key), obj in objects.items()
            if kind in self._randomly_named and (kind, key) not in self._stable
        }
        named = []
        for (kind, _), obj in objects.items():
            shown = masked_secret(obj, self._secret_annotations, lambda _: MASK) if kind.is_secret else obj
            plain = _plain(shown, aliases)
            named.append(
                (str(kind.ref(plain["metadata"].get("namespace", ""), plain["metadata"]["name"])), plain)
            )
        seen, result = Counter[str](), {}
        for name, plain in sorted(named, key=lambda entry: (entry[0], _text(entry[1]))):
            seen[name] += 1
            result[name if seen[name] == 1 else f"{name} (number {seen[name]})"] = plain
        return result


def _text(value: Any) -> bytes:
    return msgspec.json.encode(value, order="deterministic")


def _plain(obj: Data, aliases: dict[str, str]) -> Data:
    generation = obj["metadata"].get("generation")

    def plain(field: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {aliases.get(key, key): plain(key, entry) for key, entry in value.items()}
        if isinstance(value, list):
            entries = [plain("", entry) for entry in value]
            return sorted(entries, key=_order) if field in _UNORDERED else entries
        if isinstance(value, str):
            return aliases.get(value) or _TIME.sub("(a time)", _UID.sub("(a uid)", value))
        if field == "observedGeneration":
            return "(current)" if value == generation else "(an old one)"
        return value

    metadata = {field: value for field, value in obj["metadata"].items() if field not in _BOOKKEEPING}
    result: Data = plain("", obj | {"metadata": metadata})
    return result


def _order(entry: Any) -> tuple[str, bytes]:
    return str(entry.get("type", "")) if isinstance(entry, dict) else "", _text(entry)
