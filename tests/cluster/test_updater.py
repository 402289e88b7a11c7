"""An update ends whatever goes wrong in it, and waits for a worker that has begun to drain."""

from unittest import mock

import pytest

from splitflash.cluster import updater as updater_module
from splitflash.cluster.generation import Events, Generation
from splitflash.cluster.rollout import Replicas
from splitflash.config.load import load_config
from tests.support.server import eventually


class Panic(BaseException):
    """Stands in for the error that a library in Rust raises."""


@pytest.mark.parametrize("error", [KeyError("oops"), Panic("oops")])
def test_an_unforeseen_error_ends_the_update(monkeypatch, error):
    supervisor = mock.MagicMock()
    supervisor.current.pool.config = load_config()
    monkeypatch.setattr(updater_module, "find_next_models", mock.Mock(side_effect=error))
    updater = updater_module.Updater(supervisor, http=mock.Mock(), model=mock.Mock())
    updater.begin({}, allow_pause=False)
    eventually(lambda: updater.progress()["state"] == "failed")
    assert "oops" in updater.progress()["error"]
    supervisor.end_update.assert_called_once()


def test_a_worker_counts_as_surplus_even_at_the_moment_when_it_begins_to_drain():
    class Interrupted(Generation):
        """Has the supervisor act just before another thread counts the serving workers."""

        @property
        def serving(self):
            self.reconcile()
            return super().serving

    pool = mock.Mock(config=load_config(), first_workers=[mock.Mock(role="decode")])
    generation = Interrupted(pool, http=mock.Mock(), events=Events())
    generation.adopt_first_workers()
    generation.set_wanted(Replicas())
    assert generation.has_surplus
