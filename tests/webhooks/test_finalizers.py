"""A finalizer that a mutation adds, on an object that then leaves its controller's selector."""

from decklog import Controller, Metadata, Resource, replace
from decklog.data.managed_fields import touched_entries

ARMED = {"armed": "true"}
cleaned = set()


class Latch(Resource, api="webhooks.test/v1", crd=True, plural="latches"):
    pass


latches = Controller("latches", Latch, labels=ARMED, verbs=["patch"])


@latches.mutates(Latch)
async def hold(latch, ctx):
    if latch.terminating:
        return latch
    held = dict.fromkeys([*latch.metadata.finalizers, *latch.metadata.annotations])
    return replace(latch, metadata=replace(latch.metadata, finalizers=list(held)))


@latches.reconciler
async def release(latch, ctx):
    if latch.terminating:
        cleaned.add(latch.metadata.name)
        for name in latch.metadata.annotations:
            latch = await ctx.remove_finalizer(latch, name)


def test_object_that_has_left_the_selector_is_still_cleaned_up(open_rig, here):
    def latch(name, labels, *held, finalizers=()):
        notes = dict.fromkeys(held, "")
        about = {"labels": labels, "annotations": notes, "finalizers": list(finalizers)}
        return Latch(metadata=Metadata(name=name, namespace=here, **about))

    def change(name, **metadata):
        rig.patch(Latch, name, {"metadata": metadata}, here)
        rig.settle()

    with open_rig(latches, namespaces=[here]) as rig:
        made = rig.create(latch("created", ARMED, "a.test/one"), manager="ann")
        assert [entry["manager"] for entry in touched_entries(None, made)] == ["ann"]
        rig.create(latch("edited", ARMED))
        rig.apply(latch("applied", ARMED, "a.test/one"))
        rig.apply(latch("applied", ARMED, "a.test/one", "a.test/two"))
        change("applied", annotations={"a.test/two": None}, finalizers=["a.test/one"])
        change("edited", annotations={"a.test/one": ""})
        rig.create(latch("foreign", ARMED, finalizers=["other.test/theirs"]))
        rig.create(latch("never-selected", {}, "a.test/one"))
        for name in ("created", "edited", "applied", "foreign", "never-selected"):
            change(name, labels=None)
            rig.delete(Latch, name, here)
        rig.settle()
        left = [each["metadata"]["name"] for each in rig.list(Latch, here)]
        assert (cleaned, left) == ({"created", "edited", "applied"}, ["foreign", "never-selected"])
        for name in left:
            change(name, finalizers=None)
