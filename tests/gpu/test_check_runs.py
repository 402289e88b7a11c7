"""A run of `make gpu-check` goes on after any failure, and keeps its results in one JSON file."""

import json
import multiprocessing
import socket
import sys
from pathlib import Path

import pytest

from splitflash.bench.gpu import __main__ as gpu_check
from splitflash.bench.gpu.check_setup import SkippedError
from splitflash.bench.gpu.checks import checks_by_name, checks_by_title
from splitflash.bench.gpu.command import parse_arguments, run_as_asked
from splitflash.bench.gpu.report import Report, redact
from splitflash.bench.gpu.results import CheckResult, Figure
from splitflash.kernels.reference import ReferenceKernels
from tests.gpu import faults
from tests.gpu.rehearse import rehearsal_setup


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.json"


@pytest.fixture
def run(path, monkeypatch):
    """Give a function that runs the command on some setups, and returns its exit status."""

    def run(open_setups, *flags):
        monkeypatch.setattr(sys, "argv", ["gpu-check", f"--json={path}", *flags])
        return run_as_asked(parse_arguments(), open_setups, is_rehearsal=True)

    return run


def results_in(path):
    return {result["check"]: result for result in json.loads(path.read_text())["results"]}


def test_a_part_goes_on_after_a_wrong_result_a_sticky_error_and_a_crash(run, path, capsys):
    assert run(faults.setups_that_fail_in_three_ways, "--only=kernels") == 1

    results = results_in(path)
    assert list(results) == list(checks_by_title("kernels", [rehearsal_setup(ReferenceKernels())]))
    reasons = {check: each["reason"] for check, each in results.items() if each["status"] != "ok"}
    assert "is off by 1.0e-03" in reasons.pop("norms, float32")
    assert "illegal address in …/tests/gpu/faults.py" in reasons.pop("sigmoid gates, float32")
    assert reasons.pop("norms across heads, float32") == "its process ended with status -9"
    assert set(reasons) <= {"batch invariance, float32"}  # it has those ops too

    report = capsys.readouterr().out
    assert "FAIL  norms, float32: " in report
    assert "ok    attention, float32: " in report
    assert report.splitlines()[-1].startswith(f"{3 + len(reasons)} failed in ")


@pytest.mark.slow
def test_a_check_that_hangs_is_stopped_and_the_next_one_starts(run, path):
    children = set(multiprocessing.active_children())
    flags = ["--only=smoke", "--only=ranks", "--timeout=0.5"]
    assert run(faults.setups_that_hang, *flags) == 1
    results = results_in(path)
    assert "no result for 0.5 s" in results["serves at all, float32"]["reason"]
    assert list(results)[1:] == ["collectives, float32", "sharded steps, float32"]
    assert set(multiprocessing.active_children()) <= children


@pytest.mark.slow
def test_a_part_that_cannot_start_fails_once(run, path):
    assert run(faults.setups_that_cannot_start, "--only=smoke", "--only=speed") == 1
    results = results_in(path)
    assert list(results) == ["the start of smoke", "the start of speed"]
    assert all("the driver is too old" in result["reason"] for result in results.values())


def test_resuming_runs_only_the_checks_that_have_not_ended(run, path):
    earlier = Report(path, is_rehearsal=True)
    *ended, cut_off = checks_by_title("kernels", faults.sound_setups())
    earlier.results.extend(CheckResult(part="kernels", check=each, status="ok") for each in ended)
    earlier.results.append(CheckResult(part="kernels", check=cut_off))
    earlier.save()

    assert run(faults.sound_setups, "--only=kernels", "--resume") == 0
    contents = json.loads(path.read_text())
    assert [result["check"] for result in contents["results"] if result["notes"]] == [cut_off]
    assert [result["status"] for result in contents["results"]] == ["ok"] * (len(ended) + 1)
    assert contents["finished_parts"] == ["kernels"]
    assert contents["format_version"] == 1
    assert "torch" in contents["machine"]["packages"]


def test_a_file_that_cannot_be_resumed_is_refused_and_kept(run, path, capsys):
    Report(path, is_rehearsal=False)
    of_a_gpu = path.read_text()
    for text, message in ((of_a_gpu, "is from other cards"), ("[]", "cannot resume from")):
        path.write_text(text)
        assert run(faults.sound_setups, "--resume") == 2
        assert message in capsys.readouterr().err
        assert path.read_text() == text


def test_bad_flags_are_refused_before_any_check(run, path, capsys):
    assert run(faults.sound_setups, f"--json={path}/in/no/folder.json") == 2
    assert "cannot write" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        run(faults.sound_setups, "--timeout=0")
    assert "--timeout must be above 0" in capsys.readouterr().err


def test_the_file_marks_a_miss(path):
    report = Report(path, is_rehearsal=True)
    figures = [Figure(name="a", value=value, unit="s", at_most=2) for value in (1, 3)]
    report.results.append(CheckResult(part="speed", check="times", figures=figures))
    report.save()
    saved = results_in(path)["times"]["figures"]
    assert [figure["misses_target"] for figure in saved] == [False, True]
    assert [str(figure) for figure in figures] == ["a: 1.00 s (within 2)", "a: 3.00 s (OVER 2)"]


def test_messages_name_no_folder_address_or_host():
    text = f"{Path.home()}/a.py /data/team/b.py 192.0.2.7 2001:db8:0:1::7 {socket.gethostname()}"
    assert redact(text) == "…/a.py …/b.py <address> <address> <name>"
    harmless = "at 12:30:45, 2.5 GiB/s is off by 1.0e-03"
    assert redact(harmless) == harmless


def test_a_missing_package_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert gpu_check.main() == 2
    assert "pip install llguidance" in capsys.readouterr().err


def test_the_ranks_are_skipped_without_two_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("splitflash.bench.gpu.check_setup.CheckSetup.is_rehearsal", False)
    for check in checks_by_name("ranks", faults.native_setup()).values():
        with pytest.raises(SkippedError, match="it needs 2 GPUs"):
            check()
