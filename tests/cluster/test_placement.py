from splitflash.cluster.placement import shortfall

GPU, PINNED = {"CPU": 0.1, "GPU": 1}, {"CPU": 0.1, "GPU": 1, "fast": 1}


def test_workers_that_fit_are_not_refused_for_the_order_they_come_in():
    nodes = [{"CPU": 8, "GPU": 1, "fast": 1}, {"CPU": 8, "GPU": 1}, {}]
    assert shortfall([("prefill", GPU), ("decode", PINNED)], nodes) is None
    assert shortfall([("decode", {"CPU": 0.1})] * 20, [{"CPU": 2}]) is None


def test_what_is_missing_is_named():
    message = shortfall([("prefill", GPU), *[("decode", GPU)] * 3], [{"CPU": 8, "GPU": 2}])
    assert "no room for 2 decode workers. Each needs 0.1 CPU, 1 GPU" in message
    assert "8 CPU, 2 GPU in all" in message
    split = [{"CPU": 1, "GPU": 1}, {"CPU": 1, "fast": 1}]
    assert "1 fast on one node" in shortfall([("decode", PINNED)], split)
