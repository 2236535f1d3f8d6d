"""Brings a live object to the desired one, and learns which differences are the server's own doing.

The server changes what it is sent: it fills in defaults, respells quantities, drops empty values and calls
webhooks. No table could predict all that, so whatever still differs in the server's answer is *accepted*,
and kept as the object's settlement.

- While an object has no differences but accepted ones, nothing is sent.
- Any other difference is written, in one patch.
- A dry run of that patch comes first when there is no settlement, when a field is to go, and when the
  settlement says `ask_first`. One case is a creation that the server changed: a webhook may act on
  creations only, and the first patch would then undo its work.

Three words recur here. A *leftover* is a live field that is not desired, and stays since it is not ours. A
field is *agreed* if it is as desired although managedFields credits someone else. To *spare* a difference is
to leave it out of the patch.

Every request goes through a `Server`. In a reconcile, that is `decklog.engine.ensuring.Ensuring`.
"""

from dataclasses import replace

from decklog.apply.clues import (
    aliases_of,
    defaulted_labels,
    differ_only_in_style,
    has_content,
    is_free_form,
    is_plainly_real,
    is_private,
    would_be_created,
)
from decklog.apply.differences import ABSENT, Difference, Values, describe
from decklog.apply.plan import Plan, PlanInput
from decklog.apply.refusals import cannot_change, overcome
from decklog.apply.server import Server, cannot_ask, is_invalid
from decklog.data.streams.settlements import NOTHING_TO_NOTE, Settlement
from decklog.errors import ApiError


def note_creation(server: Server, created: PlanInput) -> None:
    """Learn from the answer to a creation."""
    # A webhook may act on creations only. A dry run before the first patch will show that.
    _learn(server, Plan(created), ask_first=True)


async def converge(server: Server, given: PlanInput) -> None:
    """Compare the two objects, and patch the live one unless its settlement accepts every difference.

    Raises ApiError if the object cannot be made as desired.
    """
    plan = Plan(given)
    if not (plan.differences or plan.leftovers or plan.agreed):
        return server.remember(NOTHING_TO_NOTE)
    known = await server.recall()
    if known is not None and not known.agreed <= plan.agreed:
        plan = Plan(replace(given, agreed=known.agreed))
    if not plan.differences or (known is not None and {d.name for d in plan.differences} == known.accepted):
        return server.remember(_settlement(plan, ask_first=known is not None and known.ask_first))
    try:
        await _Change(server, plan, known).carry_out()
    except ApiError as error:
        if known is not None and error.code in (400, 422):
            await server.note_refusal()
        raise


class _Change:
    """One attempt to remove the differences that are not known to be the server's doing."""

    def __init__(self, server: Server, plan: Plan, known: Settlement | None) -> None:
        self._server = server
        self._known = known
        accepted = known.accepted if known else frozenset()
        self._new = [difference for difference in plan.differences if difference.name not in accepted]
        self._plan = plan.sparing(defaulted_labels(plan, accepted))
        self._fragile = False
        """Whether some accepted difference lasts only because the patch leaves it alone."""

    async def carry_out(self) -> None:
        """Try the patch if in doubt, send it, find another if it is refused, and learn from the answer."""
        server, plan = self._server, self._plan
        live = Values(plan.given.live)
        try:
            if self._is_unsure():
                try:
                    plan = await self._rehearsed(plan)
                except ApiError as error:
                    if not cannot_ask(error):
                        raise
                    return await self._carry_out_unasked()
            answer = await server.patch(plan.patch) if plan.differences else live
        except ApiError as error:
            if not is_invalid(error):
                raise
            self._fragile = True
            plan = await overcome(server, self._plan, self._surely_asked_for(), error)
            answer = await server.patch(plan.patch) if plan.differences else live
        await self._check_reached(answer)
        _learn(server, Plan(plan.given.of(answer.obj)), ask_first=self._fragile)

    def _surely_asked_for(self) -> list[Difference]:
        """The differences other than those that only give the server a chance to work out a default anew."""
        if self._known is not None:
            return self._new
        return [new for new in self._new if not new.removes or is_plainly_real(new)]

    def _is_unsure(self) -> bool:
        """Whether to make a dry run before the patch.

        That includes the removal of a field. If the server put it back, managedFields would no longer show
        it as ours, and no later reconcile could tell that it should have gone.
        """
        if self._may_be_all_from_creation() or (self._known is not None and self._known.ask_first):
            return True
        return any(new.removes and not is_free_form(new.path) for new in self._new)

    def _may_be_all_from_creation(self) -> bool:
        """Whether nothing shows that the desired object or the live one has really changed."""
        return self._known is None or all(is_private(self._plan, new) for new in self._new)

    async def _rehearsed(self, plan: Plan) -> Plan:
        """The plan to send after a dry run of it: one with no differences, if none of them is real."""
        answer = await self._server.try_patch(plan.patch)
        for difference in self._new:
            # A value can come back from its alias, as serviceAccountName does from serviceAccount.
            aliases = aliases_of(plan, difference) if difference.remains_in(answer) else []
            if aliases and (other := await self._freed(difference, plan.dropping(aliases))):
                plan, answer = plan.dropping(aliases), other
        await self._check_reached(answer)
        # Defaults are not spared one by one: one that stays can keep the server from setting another.
        real = [difference for difference in plan.differences if not difference.remains_in(answer)]
        if not real:
            return plan.sparing(plan.differences)
        if self._known is None and differ_only_in_style(real, plan.given):
            return plan.sparing(plan.differences)
        # A webhook or a default may act on creation only.
        undoes = self._known is not None and any(each.name in self._known.accepted for each in real)
        created = await self._server.from_nothing() if undoes or self._may_be_all_from_creation() else None
        if not (from_creation := [each for each in real if created and each.remains_in(created)]):
            return plan
        self._fragile = True
        if len(from_creation) == len(real):
            return plan.sparing(plan.differences)
        plan = plan.sparing(from_creation)
        await self._server.try_patch(plan.patch)  # Shadow mode shows this answer as the write's.
        return plan

    async def _freed(self, difference: Difference, plan: Plan) -> Values | None:
        """The answer to a dry run of this other plan, if the difference is gone from it."""
        try:
            answer = await self._server.try_patch(plan.patch)
        except ApiError as error:
            if is_invalid(error):
                return None
            raise
        return None if difference.remains_in(answer) else answer

    async def _carry_out_unasked(self) -> None:
        """Without a dry run, write only what cannot be the server's doing, and learn nothing."""
        real = self._new if self._known else [new for new in self._new if is_plainly_real(new)]
        if len(real) < len(self._new):
            places = describe(new.path for new in self._new if not is_plainly_real(new))
            self._server.warn(
                f"no dry run can be made for {self._server.ref}, so these are taken for the server's own "
                f"doing and not compared: {places}"
            )
        names = {difference.name for difference in real}
        if (plan := self._plan.sparing(d for d in self._plan.differences if d.name not in names)).differences:
            await self._server.patch(plan.patch)

    async def _check_reached(self, answer: Values) -> None:
        """Raise if the server took the patch, yet kept a value that a creation would not have given.

        Without a settlement, a value that stays may as well be one that it has always had.
        """
        stuck = [
            new
            for new in self._new
            if (self._known is not None or new.owners.applied)
            and (new.live is not ABSENT or has_content(new.wanted))
            and new.remains_in(answer)
            and not is_private(self._plan, new)
        ]
        if not stuck or (created := await self._server.from_nothing()) is None:
            return
        kept = []
        for new in stuck:
            if not would_be_created(new, created[new.path]):
                # The value may be the default that another writer's field calls for.
                theirs = [other for other in self._plan.beside(new) if other.owners.theirs]
                if not (theirs and await self._freed(new, self._plan.dropping(theirs))):
                    kept.append(new.path)
        if kept:
            raise cannot_change(
                self._server.ref, kept, "it takes the patch, and keeps the old value", "Ignored"
            )


def _learn(server: Server, answered: Plan, *, ask_first: bool) -> None:
    """Accept what the server has made of the desired object. `answered` compares that with its answer."""
    lost = [each.path for each in answered.differences if each.live is ABSENT and has_content(each.wanted)]
    if lost:
        server.warn(
            f"the server did not store {describe(lost)} of {server.ref}: check its feature gates and webhooks"
        )
    server.remember(_settlement(answered, ask_first=ask_first))


def _settlement(plan: Plan, *, ask_first: bool) -> Settlement:
    """Every difference that the plan found is accepted."""
    accepted = frozenset(each.name for each in plan.differences if not is_private(plan, each))
    return Settlement(accepted, frozenset(plan.agreed), ask_first and bool(accepted))
