"""Cutting JSON at a depth."""

import json

from decklog.data.nesting import CUT, DEPTH_LIMIT, shallow
from decklog.data.objects import Kind, parse_page
from decklog.data.redaction import public_item

KIND = Kind("example.com", "v1", "Widget", "widgets")


def test_only_what_lies_deeper_is_cut():
    body = json.dumps({"text": '[[\\"{{', "deep": [[1], 2, {"a": "]"}], "after": [3]}).encode()
    cut = json.loads(CUT)
    assert json.loads(shallow(body, 2)) == {"text": '[[\\"{{', "deep": [cut, 2, cut], "after": [3]}
    assert shallow(body, 3) == body


def test_deep_object_is_the_same_in_a_page_and_alone():
    for depth in (DEPTH_LIMIT - 1, DEPTH_LIMIT, 900, 9000):
        body = b'{"kind":"Widget","metadata":{},"spec":' + b"[" * depth + b"]" * depth + b"}"
        (listed,) = parse_page(b'{"metadata":{},"items":[' + body + b"]}").bodies(KIND)
        assert public_item(KIND, listed) == public_item(KIND, body)
        assert (CUT in public_item(KIND, body).body) == (depth >= DEPTH_LIMIT)
