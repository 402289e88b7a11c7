"""A report refuses at once the files that it could not write at the end of a long run."""

import sys
from pathlib import Path

import pytest

from splitflash.bench.report import Report, print_table
from splitflash.errors import SetupError


@pytest.fixture(autouse=True)
def _in_a_folder_with_one_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("old.json").write_text("old")


@pytest.mark.parametrize(
    ("json_name", "plot_name", "cause"),
    [
        ("missing/a.json", "a.png", "a folder that exists"),
        ("a.json", "old.json/a.png", "a folder that exists"),
        (".", "a.png", "a folder that exists"),
        ("a" * 300, "a.png", "name too long"),
        ("a.png", "./a.png", "the same file"),
    ],
)
def test_files_that_cannot_be_written_are_refused(json_name, plot_name, cause):
    with pytest.raises(SetupError, match=cause):
        Report(Path(json_name), Path(plot_name))


def test_a_read_only_file_is_refused(monkeypatch):
    monkeypatch.setattr("os.access", lambda path, _: path != Path("old.json"))  # root may write any
    with pytest.raises(SetupError, match="read-only"):
        Report(Path("old.json"))


def test_the_check_changes_no_file():
    Path("link.png").symlink_to("new.png")
    Report(Path("old.json"), Path("link.png"))
    assert sorted(path.name for path in Path().iterdir()) == ["link.png", "old.json"]
    assert Path("old.json").read_text() == "old"


def test_a_plot_without_matplotlib_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SetupError, match="pip install matplotlib"):
        Report(plot_file=Path("a.png"))


@pytest.mark.parametrize("name", ["vllm[fp8]", "[/old]", "host:100:8000"])
def test_a_name_in_the_table_stays_as_it_was_typed(name, capsys):
    print_table([{"name": name}], {"Server": "{name}"})
    assert name in capsys.readouterr().out
