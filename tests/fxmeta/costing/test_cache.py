import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fxmeta.costing import cache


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


@pytest.mark.parametrize("is_signed", [False, True])
def test_a_deeply_nested_entry_is_a_miss(folder, is_signed):
    cache.store_cached("ops", "key", 12.5)
    (entry,) = folder.glob("*/*")
    text = "[" * 200_000 + "]" * 200_000
    entry.write_text(f"{cache._digest(text)}\n{text}" if is_signed else text)
    assert cache.load_cached("ops", "key") is None


def test_a_huge_entry_is_neither_read_nor_written(folder, monkeypatch):
    cache.store_cached("ops", "key", "x" * 200)
    monkeypatch.setattr(cache, "MAX_ENTRY_BYTES", 200)
    assert cache.load_cached("ops", "key") is None
    cache.store_cached("ops", "other", "x" * 200)
    assert len(list(folder.glob("*/*"))) == 1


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
