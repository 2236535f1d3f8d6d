"""Handles that stand for Secret values, so that a reconciler can pass them on without seeing them."""

from collections.abc import Callable
from contextvars import ContextVar

from decklog.errors import DecklogError

HANDLE_PREFIX = "decklog-secret:"

revealer: ContextVar[Callable[[str], bytes] | None] = ContextVar("revealer", default=None)
"""Turns a handle into its value. The live back end sets it while an effect runs."""


class SecretValue:
    """One value of a Secret. It prints, compares and is recorded as a handle that says where it is from.

    Give it to `ctx.remote`, `ctx.effect` or `ctx.observe`, or put it in the `data` of another Secret.
    """

    __slots__ = ("handle",)

    def __init__(self, handle: str) -> None:
        self.handle = handle

    def reveal(self) -> bytes:
        """The value. Only a function run by `ctx.effect` or `ctx.observe` may ask."""
        if (reveal := revealer.get()) is None:
            raise DecklogError(
                f"{self.handle} can be revealed only in a function run by ctx.effect or ctx.observe, "
                "so that history never holds it: pass the SecretValue to one"
            )
        return reveal(self.handle)

    def __repr__(self) -> str:
        return self.handle

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SecretValue) and other.handle == self.handle

    def __hash__(self) -> int:
        return hash(self.handle)
