import json
import random
import re
from fractions import Fraction

import pytest

from decklog import InvalidQuantity, Quantity

SCALES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate(["n", "u", "m", "", *"kMGT"], -3)},
    **{suffix: Fraction(1024) ** power for power, suffix in enumerate(["Ki", "Mi", "Gi", "Ti"], 1)},
    **{f"e{power}": Fraction(10) ** power for power in (-7, -3, 0, 2, 6)},
}


def samples(count):
    """Texts with the exact amount of each."""
    choose = random.Random(3).choice
    for _ in range(count):
        suffix = choose(list(SCALES))
        whole = choose([0, 1, 512, 1000, 1024, 2048, choose(range(100_000))])
        number = f"{whole}{choose(['', '', '.5', '.25', '.1', '.001', '.0'])}"
        yield number + suffix, Fraction(number) * SCALES[suffix]


def test_parsing_is_exact_and_rounds_up_to_a_nano():
    for text, amount in samples(3000):
        assert 0 <= Quantity.parse(text).nanos - amount * 10**9 < 1, text
        assert Quantity.parse(f"-{text}").nanos == -Quantity.parse(text).nanos


def test_arithmetic_loses_nothing_through_text():
    amounts = [Quantity.parse(text) for text, _ in samples(3000)]
    for a, b in zip(amounts, reversed(amounts), strict=True):
        assert Quantity.parse(str(a + b)) - b == a
        assert Quantity.parse(str(a - b)) + b == a
        assert (a < b) == ((a - b).nanos < 0)
    assert sum([Quantity.parse("0.1")] * 10, Quantity()) == Quantity.parse(1)


def test_equal_amounts_are_equal_in_any_notation():
    assert (
        len({Quantity.parse(text) for text in ("1Ki", "1024", "1.024k", "1024e0", " 1024000m ", 1024)}) == 1
    )


def test_a_sum_takes_the_notation_of_its_first_term_that_is_not_zero():
    assert str(Quantity() + Quantity.parse("1Gi") + Quantity.parse("1073741824")) == "2Gi"
    assert str(Quantity.parse("1073741824") + Quantity.parse("1Gi")) == "2147483648"


@pytest.mark.parametrize(
    "text", ["", "Gi", "1GB", "1K", "1 Gi", "1e", "1.2.3", "1e999999999", "\u0661", "9" * 99]
)
def test_malformed_text_is_refused(text):
    with pytest.raises(InvalidQuantity, match="is not a quantity"):
        Quantity.parse(text)


def as_stored(control_plane, texts):
    # Unlike a quota, the size of a volume is not rounded to a whole `m`.
    volumes = [{"name": f"v{n}", "emptyDir": {"sizeLimit": text}} for n, text in enumerate(texts)]
    pod = {"spec": {"containers": [{"name": "main", "image": "none"}], "volumes": volumes}}
    template = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "q"}, "template": pod}
    answer = control_plane.kubectl("create", "--dry-run=server", "-ojson", "-f-", stdin=json.dumps(template))
    return [volume["emptyDir"]["sizeLimit"] for volume in json.loads(answer)["template"]["spec"]["volumes"]]


def test_canonical_text_is_what_the_api_server_returns(control_plane):
    texts = [text for text, _ in samples(600)] + ["1.5Gi", "0.5Ki", "0.0001Ki", "1000Ki", "9Ei", "1E", "1e21"]
    canonical = [str(Quantity.parse(text)) for text in texts]
    # The server echoes some short spellings, such as 1.001k. Trailing zeros make it format every one.
    padded = [re.sub(r"^(\d+)\.?(\d*)", rf"\1.\g<2>{'0' * 20}", text) for text in texts]
    assert as_stored(control_plane, padded) == canonical
    assert as_stored(control_plane, canonical) == canonical
