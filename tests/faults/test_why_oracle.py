"""The one case in which the campaign lets `why` not know a reconcile whose answer is stored."""

from types import SimpleNamespace

import pytest

from tests.chaos.truth import Inquest, Request


@pytest.mark.parametrize(
    ("values", "listed", "forced", "excused"),
    [
        ("abab", True, True, True),
        ("abab", False, True, False),
        ("abab", True, False, False),
        ("abcd", True, True, False),
        ("abca", True, True, False),  # The same content came before the previous event.
    ],
)
def test_only_a_forced_patch_that_undid_an_unseen_edit_may_go_unnamed(values, listed, forced, excused):
    requests = {}
    for version, value in zip("1234", values, strict=True):
        answer = {"metadata": {"uid": "u", "resourceVersion": version}, "data": value}
        requests["u", version] = [Request(version, "patch", "decklog-parcels", 0, 0, answer, forced)]
    event, previous = (SimpleNamespace(resource_version=version, listed=listed) for version in "42")
    assert Inquest(requests, {"4"}).undid_unseen_edit(*requests["u", "4"], event, previous) is excused


@pytest.mark.parametrize(("answered", "excused"), [({"4"}, True), ({"2", "4"}, False), ({"3", "4"}, False)])
def test_other_unseen_edits_do_not_matter_but_a_stored_answer_that_shows_this_one_does(answered, excused):
    requests = {}
    for version, (ours, other) in zip("1234", ["aa", "ba", "bb", "ab"], strict=True):
        answer = {"metadata": {"uid": "u", "resourceVersion": version}, "ours": ours, "other": other}
        requests["u", version] = [Request(version, "patch", "decklog-parcels", 0, 0, answer, True)]
    event, previous = (SimpleNamespace(resource_version=version, listed=True) for version in "41")
    assert Inquest(requests, answered).undid_unseen_edit(*requests["u", "4"], event, previous) is excused
