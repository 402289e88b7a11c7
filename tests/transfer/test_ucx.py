"""Advice on UCX names the settings that the user has made, and no others."""

import os
from unittest.mock import patch

import pytest

from splitflash.bench import checkup
from splitflash.transfer.ucx import restrict_ucx_ports, ucx_advice, ucx_defaults


@pytest.fixture(autouse=True)
def no_ucx_settings():
    others = {name: value for name, value in os.environ.items() if "UCX" not in name}
    with patch.dict(os.environ, others, clear=True):
        yield


def test_a_default_neither_replaces_a_setting_nor_is_blamed():
    os.environ["UCX_NET_DEVICES"] = "eth7"
    os.environ.update(ucx_defaults(UCX_NET_DEVICES="lo", UCX_TCP_PORT_RANGE="1-2"))
    os.environ.update(ucx_defaults(UCX_TCP_CONN_NB="y"))
    assert os.environ["UCX_TCP_PORT_RANGE"] == "1-2"
    assert ucx_advice() == "Check these settings, or unset them: UCX_NET_DEVICES=eth7."


def test_the_port_range_overrules_the_hosts_own_and_is_not_blamed():
    os.environ["UCX_TCP_PORT_RANGE"] = "5-6"
    restrict_ucx_ports(1, 2)
    assert os.environ["UCX_TCP_PORT_RANGE"] == "1-2"
    assert "UCX_TCP_PORT_RANGE" not in ucx_advice()


def test_doctor_advises_unsetting_only_what_is_set(monkeypatch):
    slow_run = {"gib_per_s": 0.3, "ratio": 0.1, "over_tcp": True}
    monkeypatch.setattr(
        "splitflash.bench.transfer.measure_transfers", lambda *_, **__: [[slow_run]]
    )
    assert "unset" not in checkup._check_transfer_rate().detail.lower()
    os.environ["UCX_TLS"] = "tcp"
    assert "unset them: UCX_TLS=tcp." in checkup._check_transfer_rate().detail
