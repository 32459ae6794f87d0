"""Collectives give what NumPy gives."""

import pytest
from collective_cases import check_everything, digest_of_rounded_sums


def join(children):
    return [child.join() for child in children]


@pytest.mark.parametrize("size", range(1, 9))
def test_every_collective_type_and_operator_agrees_with_numpy(link, ranks, size):
    assert min(join(ranks(size, check_everything, len(link) + (link == "tcp")))) > 300


@pytest.mark.parametrize("places", ["abab", "abbab", "bab"])
def test_ranks_on_two_hosts_agree_with_numpy(network, ranks, places):
    hosts = dict(zip("ab", network.two_hosts(), strict=True))
    children = ranks(len(places), check_everything, 1, hosts=[hosts[place] for place in places])
    assert min(join(children)) > 300


def test_every_rank_and_every_run_get_the_same_bits(link, ranks):
    digests = [digest for _ in range(2) for digest in join(ranks(5, digest_of_rounded_sums))]
    assert len(set(digests)) == 1
