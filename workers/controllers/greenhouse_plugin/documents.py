"""YAML and JSON as Go's libraries read and write them, within limits. No error quotes the text."""

import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import yaml

from decklog import DecklogError

_MAX_DEPTH = 100
_MAX_EXPANDED = 4 << 20  # Roughly bytes, with aliases expanded: above what the API server stores.
_MAX_SELECTED = 16 << 20
_SEPARATOR = re.compile(r"---(?<![^\n]---)(?=\s|\Z)")  # `^---` would be tried at every character.
_GO_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}
_TRUE = "y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON"
_TAG = "tag:yaml.org,2002:"


class InvalidDocument(DecklogError):
    pass


class _Loader(yaml.CSafeLoader):
    """Unlike PyYAML's rules, go-yaml's have `y`, `n` and `1e3`, and leave dates and `1:30` as text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}


for _name, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": f"{_TRUE}|n|N|no|No|NO|false|False|FALSE|off|Off|OFF",
    "int": "[-+]?(0b_*[01][01_]*|0x_*[0-9a-fA-F][0-9a-fA-F_]*|0o[0-7][0-7_]*|0[0-7_]*|[1-9][0-9_]{0,18})",
    "float": r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]{1,2})?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"({_pattern})\Z"), None)
_Loader.add_constructor(_TAG + "bool", lambda _, node: str(node.value) in _TRUE.split("|"))


def go_json(value: Any) -> str:
    """Compact, with sorted keys and Go's escapes."""
    return msgspec.json.encode(value, order="sorted").decode().translate(_GO_ESCAPES)


def load_yaml(text: str) -> Any:
    """One document, as JSON data."""
    try:
        _check_size(text)
        return _as_json(yaml.load(text, _Loader))
    except (
        yaml.YAMLError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
    ) as error:  # Tags cause the rest.
        mark = getattr(error, "problem_mark", None)
        raise InvalidDocument("invalid YAML" + (f" at line {mark.line + 1}" if mark else "")) from None


def _check_size(text: str) -> None:
    """The loader recurses in C, and a few aliases can stand for gigabytes, so look at the events first."""
    size, anchored = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            anchored[event.anchor] = _MAX_EXPANDED  # An alias to it from inside would never end.
            size += 8
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = len(event.value) + 8
            size += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += anchored.get(event.anchor, 0)
        if size > _MAX_EXPANDED or len(opened) > _MAX_DEPTH:
            raise InvalidDocument(f"YAML larger than {_MAX_EXPANDED >> 20} MiB or deeper than {_MAX_DEPTH}")


def _as_json(value: Any, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:  # Aliases can nest deeper than the text does.
        raise ValueError
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else go_json(_as_json(key)): _as_json(entry, depth + 1)
            for key, entry in value.items()
        }
    if isinstance(value, list):
        return [_as_json(entry, depth + 1) for entry in value]
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 2**63 else value
    if value is None or isinstance(value, str | int):
        return value
    raise TypeError


def objects_in(manifest: str, mention: re.Pattern[str]) -> Iterator[dict[str, Any]]:
    """The objects of a Helm manifest, with Lists opened. Only documents that `mention` finds are parsed."""
    documents = [text for text in _SEPARATOR.split(manifest) if mention.search(text)]
    if sum(map(len, documents)) > _MAX_SELECTED:
        raise InvalidDocument(f"more than {_MAX_SELECTED >> 20} MiB of YAML to read")
    for text in documents:
        yield from _opened(load_yaml(text))


def _opened(found: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(found, dict):
        return
    if str(found.get("kind")).endswith("List") and isinstance(found.get("items"), list):
        for item in found["items"]:
            yield from _opened(item)
    else:
        yield found
