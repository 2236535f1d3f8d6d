"""Holds the Secret values of one pass, which sees only handles to them."""

import base64
from collections.abc import Mapping
from typing import Any

import msgspec

from decklog.api.secret import HANDLE_PREFIX
from decklog.data.redaction import MASK, map_secret_values, public_secret
from decklog.errors import DecklogError

# Masking a shorter value inside other text would mangle the text, and show what the value is.
_SHORTEST_MASKED = 4


class Vault:
    """`settings` are the values of the controller's secret settings, by handle."""

    def __init__(self, settings: Mapping[str, bytes]) -> None:
        self._values = dict(settings)
        self._exposed: set[str] = set()

    def seal(self, body: bytes, cluster: str) -> bytes:
        """A Secret, or a list of them, with a handle for each value and nothing else that could hold one."""
        answer = msgspec.json.decode(body)
        if answer.get("kind") == "Status":
            return body
        if "items" in answer:
            items = [self._seal(secret, cluster) for secret in answer["items"] or ()]
            return msgspec.json.encode({"metadata": answer["metadata"], "items": items})
        return msgspec.json.encode(self._seal(answer, cluster))

    def unseal(self, body: bytes) -> bytes:
        """A write to a Secret, with values in place of its handles."""

        def value_of(section: str, value: str) -> str:
            if section == "data" and value.startswith(HANDLE_PREFIX):
                return base64.b64encode(self.reveal(value)).decode()
            self._expose(value.encode())
            return value

        return msgspec.json.encode(map_secret_values(msgspec.json.decode(body), value_of))

    def reveal(self, handle: str) -> bytes:
        if (value := self._values.get(handle)) is None:
            raise DecklogError(f"{handle} is not from this pass: fetch its Secret again")
        self._expose(value)
        return value

    def mask(self, text: str) -> str:
        for value in sorted(self._exposed, key=len, reverse=True):
            if text == value or len(value) >= _SHORTEST_MASKED:
                text = text.replace(value, MASK)
        return text

    def mask_data(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {self.mask(key): self.mask_data(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self.mask_data(value) for value in data]
        return self.mask(data) if isinstance(data, str) else data

    def _expose(self, value: bytes) -> None:
        text = value.decode(errors="replace")
        forms = (text, text.strip(), base64.b64encode(value).decode(), repr(value)[2:-1])
        self._exposed.update(filter(None, forms))

    def _seal(self, secret: dict[str, Any], cluster: str) -> dict[str, Any]:
        public = public_secret(secret)
        meta = public["metadata"]
        path = "/".join(filter(None, (cluster, meta.get("namespace"), meta.get("name"))))
        for key, value in (secret.get("data") or {}).items():
            handle = f"{HANDLE_PREFIX}{path}/{key}@{meta.get('resourceVersion')}"
            self._values[handle] = base64.b64decode(value or "")
            public.setdefault("data", {})[key] = handle
        return public
