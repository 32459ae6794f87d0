"""towline.prometheus, read as a scraper reads it."""

import pytest

from harness import eventually, only

prometheus_client = pytest.importorskip("prometheus_client")

from prometheus_client.parser import text_string_to_metric_families  # noqa: E402

from towline.prometheus import Collector  # noqa: E402


def scraper(nodes):
    registry = prometheus_client.CollectorRegistry(auto_describe=True)
    registry.register(Collector(nodes))

    def scrape():
        text = prometheus_client.generate_latest(registry).decode()
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return {(sample.name, *sample.labels.values()): sample.value for sample in samples}

    return scrape


def test_every_number_of_the_stats_is_a_metric(new_node):
    node = new_node()
    names = {name.removeprefix("towline_").removesuffix("_total") for (name,) in scraper(node)()}
    assert names == node.stats().keys() - {"pending"}


@only("shm")
def test_counters_grow_and_gauges_fall_again(node, new_node):
    odd_name = 'a "sender"\n'
    sender = new_node()
    scrape = scraper({odd_name: sender, "receiver": node})
    sender.connect(node.listen().address).wait().send(b"12345").wait()
    eventually(lambda: scrape()["towline_unexpected_messages", "receiver"] == 1)
    node.recv().wait()

    metrics = scrape()
    assert metrics["towline_unexpected_messages", "receiver"] == 0
    assert metrics["towline_bytes_received_total", "receiver"] == 5
    assert metrics["towline_bytes_received_total", odd_name] == 0
    assert metrics["towline_peers", odd_name] == 1

    sender.close().wait()
    metrics = scrape()
    assert metrics["towline_bytes_sent_total", odd_name] == 5
    assert metrics["towline_peers", odd_name] == 0


def test_what_is_no_node_is_refused_at_once(new_node):
    for wrong in None, [new_node()], {0: new_node()}:
        with pytest.raises(TypeError, match="a dict from names to nodes"):
            Collector(wrong)
