"""The progress bar is drawn on a terminal, and nowhere else."""

import sys

import pytest

from splitflash.offline.progress import ProgressBar


@pytest.mark.parametrize(
    ("is_terminal", "enabled", "is_drawn"),
    [(True, True, True), (True, False, False), (False, True, False)],
)
def test_the_bar_needs_a_terminal(monkeypatch, capsys, is_terminal, enabled, is_drawn):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with ProgressBar(5, num_done=2, enabled=enabled) as progress:
        progress.advance(num_generated_tokens=10)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    if is_drawn:
        assert "3/5" in stderr
    else:
        assert stderr == ""
