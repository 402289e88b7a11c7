"""`shortfall` says whether workers fit a cluster's nodes, and names what is missing."""

from splitflash.cluster.placement import shortfall

ANY_GPU = {"CPU": 0.1, "GPU": 1}
FAST_GPU = {"CPU": 0.1, "GPU": 1, "fast": 1}


def test_workers_that_fit_are_not_refused_for_the_order_they_come_in():
    nodes = [{"CPU": 8, "GPU": 1, "fast": 1}, {"CPU": 8, "GPU": 1}, {}]
    assert shortfall([("prefill", ANY_GPU), ("decode", FAST_GPU)], nodes) is None


def test_fractions_that_fill_a_node_exactly_fit():
    assert shortfall([("decode", {"CPU": 0.1})] * 20, [{"CPU": 2}]) is None


def test_what_is_missing_is_named():
    message = shortfall([("prefill", ANY_GPU), *[("decode", ANY_GPU)] * 3], [{"CPU": 8, "GPU": 2}])
    assert "no room for 2 decode workers. Each needs 0.1 CPU, 1 GPU" in message
    assert "8 CPU, 2 GPU in all" in message


def test_a_workers_resources_must_be_on_one_node():
    nodes = [{"CPU": 1, "GPU": 1}, {"CPU": 1, "fast": 1}]
    assert "1 fast on one node" in shortfall([("decode", FAST_GPU)], nodes)


def test_an_address_that_no_node_has_is_named():
    nodes = [{"CPU": 1, "node:192.0.2.10": 1}]
    assert "0 node:192.0.2.11 in all" in shortfall([("decode", {"node:192.0.2.11": 0.01})], nodes)
