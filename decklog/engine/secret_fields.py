"""Keeps the credentials that other kinds than Secret hold out of a controller's records.

They are masked before the controller's code sees the object, so that a replay is given just what the live
run was. So are the annotations in which well-known tools keep a copy of the object.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec

from decklog.data.nesting import shallow
from decklog.data.objects import Kind, Ref
from decklog.data.paths import Steps, parse_path
from decklog.data.secret_annotations import MASK, is_known_copy
from decklog.data.streams.records import Op, Write
from decklog.engine.backend import Backend, Target
from decklog.engine.journal import Journal
from decklog.errors import DecklogError

_MASK = MASK.encode()


class SecretFields:
    """One controller's declarations. Each holds for every version of its kind."""

    def __init__(self) -> None:
        self._paths: dict[tuple[str, str], list[Steps]] = {}

    def add(self, kind: Kind, paths: Sequence[str]) -> None:
        readings = [steps for path in paths for steps in parse_path(path)]
        self._paths.setdefault((kind.group, kind.kind), []).extend(readings)

    def cover(self, kind: Kind | Ref) -> bool:
        return (kind.group, kind.kind) in self._paths

    def journal(self, backend: Backend) -> Journal:
        """The journal for one reconcile or review of this controller."""
        return _MaskingJournal(backend, self) if self._paths else Journal(backend)

    def masked(self, kind: Kind | Ref, *bodies: bytes) -> list[bytes]:
        """Objects, or pages of a list. Among them, two values get the same mask only if they are equal."""
        masks: dict[str, str] = {}

        def mask(value: str) -> str:
            return value and masks.setdefault(value, f"{MASK} {len(masks) + 1}" if masks else MASK)

        def masked(body: bytes) -> bytes:
            data = msgspec.json.decode(shallow(body))
            is_page = data.get("kind") in (f"{kind.kind}List", "PartialObjectMetadataList")
            for obj in data.get("items") or () if is_page else (data,):
                self._mask(kind, obj, mask)
            return msgspec.json.encode(data)

        return [body and masked(body) for body in bodies]

    def _mask(self, kind: Kind | Ref, obj: dict[str, Any], mask: Callable[[str], str]) -> None:
        for steps in self._paths[kind.group, kind.kind]:
            _mask_at(obj, steps, mask)
        annotations = (obj.get("metadata") or {}).get("annotations") or {}
        for name in filter(is_known_copy, annotations):
            annotations[name] = annotations[name] and MASK


class _MaskingJournal(Journal):
    """Masks the API server's answers, and refuses a write that has a secret value or the mask of one."""

    def __init__(self, backend: Backend, fields: SecretFields) -> None:
        super().__init__(backend)
        self._fields = fields

    def _bodies(self, target: Target, data: dict[str, Any]) -> tuple[bytes, bytes]:
        sent, recorded = super()._bodies(target, data)
        if self._fields.cover(target.kind):
            refuse_mask(target.ref, sent)
            if _MASK in self._fields.masked(target.kind, sent)[0]:
                raise DecklogError(
                    f"this write sets a secret field of {target.ref}, which history would then have: "
                    "leave the field out"
                )
        return sent, recorded

    async def _read(self, op: Op, ref: Ref, query: str, answer: Awaitable[bytes]) -> bytes:
        return await super()._read(op, ref, query, self._masked(ref, answer))

    async def _write(self, write: Write, answer: Awaitable[bytes]) -> bytes:
        return await super()._write(write, self._masked(write.ref, answer))

    async def _masked(self, ref: Ref, answer: Awaitable[bytes]) -> bytes:
        body = await answer
        return self._fields.masked(ref, body)[0] if self._fields.cover(ref) else body


def refuse_mask(ref: Ref, change: bytes) -> None:
    if _MASK in change:
        raise DecklogError(f"the mask of a secret field would be written to {ref}: leave that field alone")


def _mask_at(value: Any, steps: Steps, mask: Callable[[str], str]) -> Any:
    """Masks every string at the path and below it, in place."""
    if isinstance(value, dict):
        for key, entry in value.items():
            if not steps or steps[0].names(key):
                value[key] = _mask_at(entry, steps[1:], mask)
    elif isinstance(value, list):
        for place, entry in enumerate(value):
            if not steps or steps[0].picks(entry, place):
                value[place] = _mask_at(entry, steps[1:], mask)
            elif steps[0].dotted:  # A path that lacks its `[*]` must not leave the values in clear.
                _mask_at(entry, steps, mask)
    elif isinstance(value, str) and not steps:
        return mask(value)
    return value
