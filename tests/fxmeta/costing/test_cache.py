import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fxmeta.costing import cache
from fxmeta.hardware import files


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FXMETA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_entries_are_kept_by_namespace_and_key():
    cache.store_cached("ops", "../any text", {"seconds": 0.1, "shape": (2, 3)})
    assert cache.load_cached("ops", "../any text") == {"seconds": 0.1, "shape": [2, 3]}
    assert cache.load_cached("ops", "other") is None
    assert cache.load_cached("plans", "../any text") is None


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-3], lambda b: b"\xff", lambda b: b"[]", lambda b: b.replace(b"12.5", b"13.5")],
)
def test_a_damaged_entry_is_a_miss(folder, damage):
    cache.store_cached("ops", "key", 12.5)
    (entry,) = folder.glob("*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load_cached("ops", "key") is None


@pytest.mark.parametrize("opening", ["[", '{"data":'])
def test_a_deeply_nested_entry_is_a_miss(folder, opening):
    cache.store_cached("ops", "key", 12.5)
    (entry,) = folder.glob("*/*")
    entry.write_text(opening * 200_000)
    assert cache.load_cached("ops", "key") is None


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_JSON_BYTES", 100), ("MAX_JSON_VALUES", 20), ("MAX_JSON_DEPTH", 2)]
)
def test_an_entry_beyond_a_limit_is_a_miss(monkeypatch, limit, value):
    cache.store_cached("ops", "key", data := [[[1]]] * 20)
    assert cache.load_cached("ops", "key") == data
    monkeypatch.setattr(files, limit, value)
    assert cache.load_cached("ops", "key") is None


def test_an_unwritable_cache_is_a_miss(folder):
    folder.write_text("a file is in the way")
    cache.store_cached("ops", "key", 1)
    assert cache.load_cached("ops", "key") is None


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("FXMETA_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_dir() == tmp_path / "fxmeta"


def test_readers_never_see_half_an_entry():
    def write_then_read(number):
        cache.store_cached("ops", "key", [number] * 5000)
        return cache.load_cached("ops", "key")

    with ThreadPoolExecutor(4) as pool:
        assert all(len(set(seen)) == 1 for seen in pool.map(write_then_read, range(60)))


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "plan.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*plan\.json"):
        cache.write_atomically(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_write_follows_links_and_keeps_permissions(tmp_path):
    path, link = tmp_path / "plan.json", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    cache.write_atomically(link, "new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)
