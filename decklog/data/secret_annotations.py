"""Which annotations of a Secret may be seen.

Tools keep a copy of a Secret's data in its annotations, so all are hidden unless a controller declares them.
A declaration is a pattern: an annotation's name, or a prefix such as `example.com/*`. What it matches is
public, like a label, with two exceptions. No pattern matches the annotations in which well-known tools keep
their copies, and a value that turns out to hold the Secret's data is replaced by the mask.
"""

import base64
import binascii
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from decklog.data.managed_fields import entries_of, owned_in_metadata
from decklog.errors import DecklogError

Patterns = tuple[str, ...]

MASK = "[secret]"
HANDLE_PREFIX = "decklog-secret:"
UNLIKELY_BY_CHANCE = 12
"""A text that has a Secret's value of this many characters in it most likely took it from there."""

_PATTERN = re.compile(r"([a-z0-9][-.a-z0-9]*/)?[A-Za-z0-9][-.\w]*|[a-z0-9][-.a-z0-9]*/[-.\w]*\*", re.ASCII)
# Those of kubectl, kopf, Banzai Cloud's operators, Rancher, kapp and OpenShift.
_KNOWN_COPIES = re.compile(
    r"last-(applied|handled)(-configuration)?$|rio\.cattle\.io/applied$|^kapp\.k14s\.io/original"
    r"|^openshift\.io/token-secret\.value$"
)
_COPIED_MANIFEST = re.compile(r'"(data|stringData)\\*"\s*:\s*\{|^(data|stringData):', re.MULTILINE)
_CREDENTIAL_KEY = re.compile(r"pass|pw|token|secret|key|cred|auth|salt|seed", re.IGNORECASE)
_LIKE_A_NAME = re.compile(r"[a-z]+\d{0,3}([-._/][a-z]*\d{0,3})*")


def checked(patterns: Iterable[str]) -> Patterns:
    """A controller's declaration, in a fixed order. Raises DecklogError."""
    for pattern in (patterns := list(patterns)):
        if not (isinstance(pattern, str) and _PATTERN.fullmatch(pattern)):
            raise DecklogError(
                f"{pattern!r} cannot be in secret_annotations: give an annotation's name, or a prefix that "
                'includes its domain, such as "example.com/*"'
            )
        if is_known_copy(pattern):
            raise DecklogError(
                f"{pattern} holds a copy of a Secret's data, which history must never have: take it out of "
                "secret_annotations, and get handles for the data with ctx.fetch"
            )
    return tuple(sorted(set(patterns)))


def matches(patterns: Patterns, name: str) -> bool:
    """`name` may be a pattern too. It then matches if all that it stands for does."""
    found = any(name.startswith(each[:-1]) if each.endswith("*") else name == each for each in patterns)
    return found and not is_known_copy(name)


def is_known_copy(name: str) -> bool:
    """Whether a well-known tool keeps a copy of an object in the annotation of this name."""
    return bool(_KNOWN_COPIES.search(name))


def covers(patterns: Patterns, others: Patterns) -> bool:
    return all(matches(patterns, other) for other in others)


def shown_annotations(secret: dict[str, Any], patterns: Patterns) -> dict[str, Any]:
    """Those annotations of a Secret, or of a patch for one, that the patterns let anyone see."""
    metadata = secret.get("metadata")
    if not (
        patterns and isinstance(metadata, dict) and isinstance(given := metadata.get("annotations"), dict)
    ):
        return {}
    found = {name: given[name] for name in sorted(given) if matches(patterns, name)}
    values = list(_telling_values(secret)) if found else []
    return {name: MASK if text and _gives_away(str(text), values) else text for name, text in found.items()}


def unpublished(secret: dict[str, Any], patterns: Patterns) -> list[str]:
    """Of the annotations that match, those that a published Secret lacks though it had them, or may have.

    Its managedFields name all its annotations. Release 0.1 published neither.
    """
    metadata = secret["metadata"]
    shown = metadata.get("annotations", {})
    if "managedFields" not in metadata:
        return [] if shown else list(patterns)
    names = {member.removeprefix("f:") for member in owned_in_metadata(entries_of(secret), "annotations")}
    return sorted(name for name in names - shown.keys() if matches(patterns, name))


def names_a_credential(key: str) -> bool:
    """Whether a key of a Secret's data says that its value is more than, say, a user's name."""
    return bool(_CREDENTIAL_KEY.search(key))


def _gives_away(text: str, values: list[str]) -> bool:
    # A handle in a write is replaced by its value, so one that a stranger has typed must not be passed on.
    return (
        HANDLE_PREFIX in text or bool(_COPIED_MANIFEST.search(text)) or any(each in text for each in values)
    )


def _telling_values(secret: dict[str, Any]) -> Iterator[str]:
    """The Secret's values, plain and in base64, except those that an annotation may have by chance.

    A user called `payments-service` may well be replicated to a namespace of that name.
    """
    for section in ("data", "stringData"):
        for key, text in entries.items() if isinstance(entries := secret.get(section), dict) else ():
            plain = str(text).encode(errors="replace")
            if section == "data":
                with suppress(binascii.Error):
                    plain = base64.b64decode(plain, validate=True)
            if len(value := plain.decode(errors="replace").strip()) >= UNLIKELY_BY_CHANCE:
                yield base64.b64encode(plain).decode()
                if names_a_credential(key) or not _LIKE_A_NAME.fullmatch(value):
                    yield value
