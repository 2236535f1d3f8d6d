import random

import pytest

from decklog.data.objects import Key
from decklog.data.partitions import PARTITIONS, assign, pack, partition_bit, unpack


def members(seed, count):
    generator = random.Random(seed)
    return [f"worker-{generator.getrandbits(24):06x}" for _ in range(count)]


@pytest.mark.parametrize("count", [1, 2, 3, 5, 7, 13, 241])
def test_every_partition_has_one_owner_and_shares_differ_by_at_most_one(count):
    shares = assign("pool", PARTITIONS, members(count, count)).values()
    assert sum(shares) == (1 << PARTITIONS) - 1
    sizes = [share.bit_count() for share in shares]
    assert sum(sizes) == PARTITIONS
    assert max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("seed", range(20))
def test_a_fifth_member_moves_about_a_fifth(seed):
    five = members(seed, 5)
    before, after = assign("pool", PARTITIONS, five[:4]), assign("pool", PARTITIONS, five)
    moved = sum((share & ~after[member]).bit_count() for member, share in before.items())
    assert 0.2 <= moved / PARTITIONS < 0.3


def test_a_keys_partition_never_changes_between_releases():
    keys = [Key("", "solar"), Key("default", "widget-1")]
    assert [partition_bit(key).bit_length() - 1 for key in keys] == [113, 153]


def test_partition_sets_survive_packing():
    for partitions in (0, 1, 1 << 239, (1 << PARTITIONS) - 1):
        assert unpack(pack(partitions)) == partitions
