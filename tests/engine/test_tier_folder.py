"""Whatever is in the disk tier's folder, or happens to its disk, changes no answer."""

import errno
import fcntl
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from splitflash import LLM, SamplingParams
from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.config.load import load_config
from splitflash.engine.tiers import budget, disk, files, identity, store
from splitflash.engine.tiers.files import DamagedEntryError, PageFiles
from splitflash.engine.tiers.folder import SUBFOLDER
from splitflash.errors import SetupError
from tests.support import checkpoints
from tests.support.rig import Rig, random_prompt
from tests.support.tiers import AGGREGATED, entries, flip_bit, on_disk, outcome, serve, tier_status

PROMPT = random_prompt(108)
BLOCK = 4096
CONTENT = memoryview(bytes(range(256)))  # with its header, it takes one block


@pytest.fixture
def settings(tiny, tmp_path):
    return tiny.settings | AGGREGATED | on_disk(tmp_path / "cache")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def expected(tiny):
    return outcome(serve(Rig(tiny.settings | AGGREGATED), PROMPT, 4))


def cached_tokens_after_restart(settings, expected=None, **fields):
    result = serve(Rig(settings), PROMPT, 4, **fields)
    assert expected in (None, outcome(result))
    return result.prefill_stats.cached_tokens


def key(number):
    return number.to_bytes(32)


def tier_warnings(caplog):
    return [record.message for record in caplog.records if "disk tier" in record.message]


# Damage.


def test_every_flipped_bit_and_every_other_length_is_noticed(folder):
    pages = PageFiles(folder, max_bytes=BLOCK)
    pages.write(key(0), CONTENT)
    (file,) = entries(folder)
    sound = file.read_bytes()
    number = int.from_bytes(sound)
    flipped = [(number ^ 1 << bit).to_bytes(len(sound)) for bit in range(8 * len(sound))]
    for damaged in [*flipped, *(sound[:length] for length in range(len(sound))), sound + b"\0"]:
        file.write_bytes(damaged)
        with pytest.raises(DamagedEntryError):
            pages.read(key(0), memoryview(bytearray(len(CONTENT))))
        assert not file.exists()


def replace_by(make):
    def damage(file, other):
        file.unlink()
        make(file, other)

    return damage


DAMAGE = {
    "truncated": lambda file, other: os.truncate(file, file.stat().st_size // 2),
    "bit-flipped": lambda file, other: flip_bit(file, 5000),
    "another page": lambda file, other: file.write_bytes(other.read_bytes()),
    "deleted": lambda file, other: file.unlink(),
    "a link": replace_by(lambda file, other: file.symlink_to(other)),
    "a pipe": replace_by(lambda file, other: os.mkfifo(file)),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_entry_ends_the_hit_before_it_and_is_written_anew(settings, folder, expected, kind):
    cached_tokens_after_restart(settings)
    first, _, third, _, fifth, _ = reversed(entries(folder))
    for file in (third, fifth):
        DAMAGE[kind](file, first)
    rig = Rig(settings)
    result = serve(rig, PROMPT, 4)
    assert (outcome(result), result.prefill_stats.cached_tokens) == (expected, 32)
    has_file = kind in ("truncated", "bit-flipped", "another page")
    assert tier_status(rig).damaged_pages == (2 if has_file else 0)
    assert cached_tokens_after_restart(settings, expected) == 96


# The key.


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "bfloat16"},
        {"quantization": "int8"},
        {"kernels.backend": "reference"},
        {"speculative.model": "none"},
        {"speculative.window": 20},
        {"kv_cache.page_size": 32},
    ],
    ids=str,
)
def test_a_setting_that_shapes_pages_makes_them_a_miss(settings, change):
    cached_tokens_after_restart(settings)
    rig = Rig(settings | change)
    assert serve(rig, PROMPT, 4).prefill_stats.cached_tokens == 0
    assert tier_status(rig).damaged_pages == 0  # they were never taken for its own


def test_pool_sizes_draft_length_and_the_models_place_are_no_part_of_the_key(
    tiny, settings, tmp_path
):
    cached_tokens_after_restart(settings)
    changes = {
        "model": str(checkpoints.edited_copy(tiny.model, tmp_path / "moved")),
        "kv_cache.max_tokens": 512,
        "max_model_len": 400,
        "speculative.num_speculative_tokens": 2,
        "scheduler.prefill_chunk": 7,
    }
    assert cached_tokens_after_restart(settings | changes) == 96


def test_other_weights_another_config_or_another_drafter_miss(tiny, settings, tmp_path):
    cached_tokens_after_restart(settings)
    checkpoints.save_target(tmp_path / "weights", seed=1)
    rope = {"rope_type": "default", "rope_theta": 500.0}
    checkpoints.edited_copy(tiny.model, tmp_path / "rope", rope_parameters=rope)
    checkpoints.make_drafter(tiny.target, seed=1).save_pretrained(tmp_path / "drafter")
    for change in (
        {"model": str(tmp_path / "weights")},
        {"model": str(tmp_path / "rope")},
        {"speculative.model": str(tmp_path / "drafter")},
    ):
        assert cached_tokens_after_restart(settings | change) == 0
    assert cached_tokens_after_restart(settings) == 96


def test_a_fine_tune_that_differs_in_one_bit_misses(tiny, settings, tmp_path):
    cached_tokens_after_restart(settings)
    tuned = shutil.copytree(tiny.model, tmp_path / "tuned")
    weights = tuned / "model.safetensors"
    flip_bit(weights, weights.stat().st_size // 8 * 4)
    assert cached_tokens_after_restart(settings | {"model": str(tuned)}) == 0


def test_rounded_activations_are_part_of_the_key(settings):
    settings |= {"dtype": "bfloat16", "quantization": "int8"}
    if not Rig(settings).decode.engine.runner.kernels.int8_activations:
        pytest.skip("this processor's kernels round no activations")
    cached_tokens_after_restart(settings)
    assert cached_tokens_after_restart(settings | {"kernels.int8_activations": False}) == 0


def test_another_release_or_format_misses(settings, monkeypatch):
    cached_tokens_after_restart(settings)
    monkeypatch.setattr(identity, "_installed_version", lambda package: "0.0.0")
    assert cached_tokens_after_restart(settings) == 0
    monkeypatch.setattr(store, "FORMAT_VERSION", files.FORMAT_VERSION + 1)
    assert cached_tokens_after_restart(settings) == 0


def test_other_code_under_the_same_version_misses(settings, tmp_path, monkeypatch):
    """A `git pull` or a new build of the kernels changes no version number."""
    package = tmp_path / "package"
    shutil.copytree(identity._PACKAGE, package, ignore=shutil.ignore_patterns("bundled"))

    def cached_tokens_after_writing(name):
        with (package / name).open("ab") as file:
            file.write(b"\n")
        monkeypatch.setattr(identity, "_CODE_FINGERPRINT", identity._fingerprint_code(package))
        return cached_tokens_after_restart(settings)

    cached_tokens_after_restart(settings)
    names = ["models/rope.pyc", "models/layers/rope.py", "kernels/cpu/_native.abi3.so"]
    assert [cached_tokens_after_writing(name) for name in names] == [96, 0, 0]


def test_a_salt_shares_pages_only_with_itself(settings):
    salts = ["a", "", "b", "a"]
    hits = [cached_tokens_after_restart(settings, cache_salt=salt) for salt in salts]
    assert hits == [0, 0, 0, 96]


# The folder.


def test_the_folder_and_its_files_are_private_whatever_the_umask(settings, folder):
    umask = os.umask(0)
    try:
        cached_tokens_after_restart(settings)
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    (folder / SUBFOLDER).chmod(0o777)
    Rig(settings)
    assert stat.S_IMODE((folder / SUBFOLDER).stat().st_mode) == 0o700


def test_a_link_a_file_and_another_users_folder_are_refused(settings, folder, monkeypatch):
    def assert_refused(reason):
        with pytest.raises(SetupError, match=f"kv_cache.disk_path=.* {reason}"):
            Rig(settings)

    folder.symlink_to(folder.parent)
    assert_refused("is a symbolic link")
    folder.unlink()
    folder.write_text("notes")
    assert_refused("is not a folder")
    with pytest.raises(SetupError, match="Not a directory"):
        Rig(settings | on_disk(folder / "below"))
    folder.unlink()
    folder.mkdir()
    (folder / SUBFOLDER).symlink_to(folder.parent)
    assert_refused(f".*{SUBFOLDER} is a symbolic link")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert_refused("belongs to another user")


def test_a_folder_that_becomes_a_link_is_neither_read_nor_written(settings, folder, expected):
    cached_tokens_after_restart(settings)
    rig = Rig(settings)
    elsewhere = folder.rename(folder.with_name("elsewhere"))
    folder.symlink_to(elsewhere)
    result = serve(rig, PROMPT, 4)
    serve(rig, random_prompt(50), 4)
    assert (outcome(result), result.prefill_stats.cached_tokens) == (expected, 0)
    assert len(entries(elsewhere)) == 6


def test_a_folder_that_is_deleted_is_made_again(settings, folder, expected):
    rig = Rig(settings)
    folder.rename(folder.with_name("gone"))
    assert outcome(serve(rig, PROMPT, 4)) == expected
    assert cached_tokens_after_restart(settings, expected) == 96


def test_a_path_may_be_relative_or_begin_with_a_tilde(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    rig = Rig(settings | on_disk("kv/pages"))
    monkeypatch.chdir("/")
    serve(rig, PROMPT, 4)
    assert cached_tokens_after_restart(settings | on_disk("~/kv/pages/")) == 96
    with pytest.raises(SetupError, match="disk_path=~nobody-here/kv cannot be used"):
        Rig(settings | on_disk("~nobody-here/kv"))


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"kv_cache.prefix_reuse": False}, "no cache tier, since kv_cache.prefix_reuse is off"),
        ({"speculative.kv_layout": "unpaired"}, "no cache tier, since it can reuse no prefix"),
        ({"kv_cache.host_gib": 1}, "host_gib has no effect on a CPU"),
        ({"kv_cache.disk_path": None}, "disk_gib has no effect without kv_cache.disk_path"),
    ],
)
def test_a_setting_without_effect_is_named(settings, change, note):
    def count_notes(settings):
        config = load_config(flags=settings)
        return sum(note in each for each in resolve(config, find_models(config)).notes)

    assert (count_notes(settings), count_notes(settings | change)) == (0, 1)


# The budget.


def test_writers_share_one_budget_and_delete_only_their_own_files(folder):
    others = [folder / "notes.txt", folder / f"{'a' * 64}.page", folder / SUBFOLDER / "my.page"]
    for file in others:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")

    def write_many(writer):
        pages = PageFiles(folder, max_bytes=20 * BLOCK)
        for number in range(150):
            pages.write(key(1000 * writer + number), CONTENT)
            with budget.lock_folder(descriptor := os.open(folder / SUBFOLDER, os.O_RDONLY)):
                assert len(entries(folder, ".pa*")) <= 20 + len(["my.page"])
            os.close(descriptor)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write_many, range(3)))
    assert len(entries(folder)) == 20 + len(["my.page"])
    assert [file.read_text() for file in others] == ["mine"] * 3


@pytest.mark.parametrize("ledger", [b"", b"\0" * 12, b"\xff" * 12])
def test_a_damaged_ledger_is_counted_anew(folder, ledger):
    pages = PageFiles(folder, max_bytes=4 * BLOCK)
    for number in range(8):
        pages.write(key(number), CONTENT)
        (folder / SUBFOLDER / "usage").write_bytes(ledger)
    assert pages.touch([key(number) for number in range(8)]) == set(map(key, range(4, 8)))


def test_a_page_that_another_worker_has_just_written_is_neither_written_nor_counted_again(folder):
    prefill, decode = (PageFiles(folder, max_bytes=2 * BLOCK) for _ in range(2))
    prefill.write(key(0), CONTENT)
    decode.tidy()
    assert not decode.write(key(0), CONTENT)
    assert decode.write(key(1), CONTENT)
    assert len(entries(folder)) == 2 and decode.budget.used_bytes == 2 * BLOCK


def test_failed_writes_take_no_room_from_sound_entries(folder, monkeypatch):
    pages = PageFiles(folder, max_bytes=4 * BLOCK)
    for number in range(3):
        pages.write(key(number), CONTENT)
    pages.tidy()
    monkeypatch.setattr(files, "_write_all", Mock(side_effect=OSError(errno.EIO, "it fails")))
    for number in range(3, 8):
        with pytest.raises(OSError, match="it fails"):
            pages.write(key(number), CONTENT)
    assert (len(entries(folder, ".pa*")), pages.budget.used_bytes) == (3, 3 * BLOCK)


def test_a_start_trims_to_a_lower_budget_and_removes_only_dead_writers_files(folder):
    pages = PageFiles(folder, max_bytes=8 * BLOCK)
    for number in range(8):
        pages.write(key(number), CONTENT)
    dead, live = (folder / SUBFOLDER / f"{key(number).hex()}.part" for number in (8, 9))
    dead.write_bytes(b"half")
    live.write_bytes(b"half")
    with live.open() as in_use:
        fcntl.flock(in_use, fcntl.LOCK_EX)
        PageFiles(folder, max_bytes=3 * BLOCK).tidy()
        assert not pages.write(key(9), CONTENT)
    assert entries(folder, ".part") == [live]
    assert pages.touch([key(number) for number in range(10)]) == {key(6), key(7)}


# The disk.


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EIO], ids=os.strerror)
def test_a_disk_that_takes_no_writes_stops_nothing_and_warns_once(
    settings, folder, expected, monkeypatch, caplog, code
):
    def fail(file, content):
        raise OSError(code, os.strerror(code))

    rig = Rig(settings)
    with monkeypatch.context() as patch:
        patch.setattr(files, "_write_all", fail)
        assert outcome(serve(rig, PROMPT, 4)) == expected
    (warning,) = tier_warnings(caplog)
    assert os.strerror(code) in warning
    assert tier_status(rig).dropped_pages >= 6 and not entries(folder, ".pa*")

    serve(rig, PROMPT, 4)  # the disk works again
    assert cached_tokens_after_restart(settings, expected) == 96


def test_a_budget_below_one_page_is_named(settings, folder, expected, caplog):
    assert cached_tokens_after_restart(settings | on_disk(folder, gib=1e-6), expected) == 0
    (warning,) = tier_warnings(caplog)
    assert "kv_cache.disk_gib is less than a page" in warning and not entries(folder, ".pa*")


def test_a_frozen_writers_lock_stops_only_writes(settings, folder, expected, monkeypatch):
    cached_tokens_after_restart(settings)
    monkeypatch.setattr(budget, "_LOCK_TIMEOUT_S", 0.01)
    descriptor = os.open(folder / SUBFOLDER, os.O_RDONLY)
    with budget.lock_folder(descriptor):
        assert cached_tokens_after_restart(settings, expected) == 96
        serve(Rig(settings), random_prompt(50), 4)
    os.close(descriptor)
    assert len(entries(folder)) == 6


def test_a_frozen_writers_lock_is_waited_for_once_and_not_for_each_page(folder, monkeypatch):
    pages = PageFiles(folder, max_bytes=8 * BLOCK)
    pages.tidy()
    clock = SimpleNamespace(sleep=Mock(), monotonic=lambda: clock.sleep.call_count)
    monkeypatch.setattr(budget, "time", clock)

    def count_waits(number):
        before = clock.sleep.call_count
        with pytest.raises(TimeoutError):
            pages.write(key(number), CONTENT)
        return clock.sleep.call_count - before

    descriptor = os.open(folder / SUBFOLDER, os.O_RDONLY)
    for first in (0, 10):  # once the lock was free again, it is worth a new wait
        with budget.lock_folder(descriptor):
            assert count_waits(first) > 0
            assert count_waits(first + 1) == 0
        assert pages.write(key(first), CONTENT)
    os.close(descriptor)


def test_a_crawling_disk_does_not_keep_a_batch_pinned_until_all_is_written(settings, monkeypatch):
    rig = Rig(settings)
    page_files = rig.ranks["decode"][0].store.disk.files
    page_files.write = Mock(wraps=page_files.write)
    seconds_per_write = 0.8 * disk.TIMEOUT_S  # so that no single write counts as hanging
    clock = SimpleNamespace(perf_counter=lambda: seconds_per_write * page_files.write.call_count)
    monkeypatch.setattr(store, "time", clock)
    rig.paused_tier_threads.add("saver")
    rig.generate(PROMPT, 4)
    assert rig.decode.status().pages_in_use == 6

    rig.tier_threads["decode"]["saver"].run_one()
    rig.tick()
    assert (page_files.write.call_count, tier_status(rig).dropped_pages) == (2, 4)


def test_a_read_that_hangs_is_given_up_and_never_reaches_the_kv_cache(
    settings, expected, monkeypatch, caplog
):
    cached_tokens_after_restart(settings)
    rig = Rig(settings)
    page_files = rig.ranks["decode"][0].store.disk.files
    may_end, has_ended = threading.Event(), threading.Event()

    def hang(key, page):
        may_end.wait(60)
        page[:] = b"\xff" * len(page)
        has_ended.set()
        return True

    monkeypatch.setattr(disk, "TIMEOUT_S", 0.2)
    monkeypatch.setattr(page_files, "read", hang)
    result = serve(rig, PROMPT, 4)
    assert (outcome(result), result.prefill_stats.cached_tokens) == (expected, 0)
    assert any("has not answered" in warning for warning in tier_warnings(caplog))

    caches = rig.decode.engine.runner.caches
    before = {name: cache.clone() for name, cache in caches.items()}
    may_end.set()
    assert has_ended.wait(60)
    torch.testing.assert_close(caches, before, rtol=0, atol=0, equal_nan=True)


def test_llm_has_saved_its_pages_when_it_returns(tiny, folder):
    def generate():
        kv_cache = {"page_size": 16, "max_tokens": 256, "disk_path": folder}
        llm = LLM(tiny.model, draft=tiny.draft, kv_cache=kv_cache, decode={"threads": 1})
        params = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
        (output,) = llm.generate(PROMPT, params)
        assert llm._engine.worker.status().tiers.unsaved_pages == 0
        return list(output.outputs[0].token_ids), output.num_cached_tokens

    answer = tiny.ref(PROMPT, 10)
    assert [generate(), generate()] == [(answer, 0), (answer, 96)]
