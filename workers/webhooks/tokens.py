"""Tells the API server from other callers, by a token in the path that only its configuration holds.

An API server shows a webhook no credential unless its administrator has arranged that. And when it cannot
reach a webhook, it quotes the whole URL to whoever sent the request. So a token is replaced often, and each
one names the moment of its making and its predecessor's. Any worker that has the key can check a token that
it has never seen, and an old one stops working only once its successor is in the configuration. A worker that
cannot write the configuration therefore locks nobody out.
"""

import hmac
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from decklog.data.streams.admissions import Role

GRACE_SECONDS = 30
"""How long API servers get to learn of a new token."""


class Issue(NamedTuple):
    """When a token was made, and when the one before it was, in seconds since the epoch."""

    at: int
    previous: int


FIXED = Issue(0, 0)
"""For a token that is never replaced. Changing a CRD's would end every watch of its kind."""


class Tokens:
    """Each role has its own, since more people may read a CRD than a webhook configuration."""

    def __init__(self, now: Callable[[], float] = time.time) -> None:
        self._key = b""
        self._now = now
        self._current = {Role.CONVERT: FIXED}
        self._genuine: dict[tuple[Role, str], Issue] = {}
        self._shown: dict[Role, Issue] = {}

    def use_key(self, key: bytes) -> None:
        if key != self._key:
            self._key, self._genuine = key, {}

    def path(self, role: Role, name: str, issue: Issue) -> str:
        """Where the API server is to call the webhook or convert the CRD of this name."""
        return f"/{role}/{name}/{self._token(role, issue)}"

    def successor(self, issue: Issue | None) -> Issue:
        previous = issue.at if issue else 0
        return Issue(max(int(self._now()), previous + 1), previous)

    def issue_of(self, role: Role, token: str) -> Issue | None:
        """None unless the token was made with our key."""
        if (issue := self._genuine.get((role, token))) is not None:
            return issue
        try:
            at, previous, _ = token.split(".")
            issue = Issue(int(at, 16), int(previous, 16))
        except ValueError:
            return None
        if not (self._key and token.isascii() and hmac.compare_digest(token, self._token(role, issue))):
            return None
        self._genuine[role, token] = issue
        return issue

    def observe(self, role: Role, issue: Issue) -> None:
        """The configuration now holds this token."""
        if self._current.get(role) != issue:
            self._current[role], self._genuine = issue, {}

    def note_late_answer(self) -> None:
        """The API server may have given up on a request, and shown its sender a current token."""
        self._shown = dict(self._current)

    def may_be_shown(self, role: Role, issue: Issue) -> bool:
        return self._shown.get(role) == issue

    def admits(self, role: Role, token: str) -> bool:
        if (issue := self.issue_of(role, token)) is None:
            return False
        at, previous = self._current.get(role) or (math.inf, math.inf)
        return issue.at >= at or (issue.at >= previous and self._now() < at + GRACE_SECONDS)

    def _token(self, role: Role, issue: Issue) -> str:
        """A Service's path takes only what a DNS name does."""
        times = f"{issue.at:x}.{issue.previous:x}"
        return f"{times}.{hmac.new(self._key, f'{role} {times}'.encode(), 'sha256').hexdigest()[:32]}"
