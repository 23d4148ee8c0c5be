"""The cache's folder: damage, its bound, and where it lies."""

import os
import threading
from pathlib import Path

import pytest

from autoshard.cache import folder
from autoshard.cache.folder import CacheFolder, cache_folder
from tests.twins import refused

A, B, C = (f"{letter * 64}.plan" for letter in "abc")


@pytest.mark.parametrize(
    "damage", [lambda d: b"", lambda d: d[:-1], lambda d: d + b"\0", lambda d: d[:40] + b"?" + d[41:]]
)
def test_a_damaged_entry_is_a_miss(tmp_path, damage):
    cache = CacheFolder(tmp_path)
    cache.put(A, b"x" * 100)
    assert cache.get(A) == b"x" * 100
    (tmp_path / A).write_bytes(damage((tmp_path / A).read_bytes()))
    assert cache.get(A) is None


def test_an_entry_under_another_name_or_of_another_user_is_a_miss(tmp_path, monkeypatch):
    cache = CacheFolder(tmp_path)
    cache.put(A, b"x")
    (tmp_path / B).write_bytes((tmp_path / A).read_bytes())
    assert cache.get(B) is None
    monkeypatch.setattr(os, "getuid", lambda: (tmp_path / A).stat().st_uid + 1)
    assert cache.get(A) is None


def test_the_least_recently_used_entries_go_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "MOST_BYTES", 2500)
    cache, others = CacheFolder(tmp_path), {"notes.plan": 5000, f"{A}.left.tmp": 1000}
    for age, name in enumerate([A, B, *others], 1):
        (tmp_path / name).write_bytes(bytes(others[name])) if name in others else cache.put(name, bytes(1000))
        os.utime(tmp_path / name, (age, age))
    assert cache.get(A)
    cache.put(C, bytes(1000))
    assert {path.name for path in tmp_path.iterdir()} == {A, C, "notes.plan"}


def test_a_reader_never_sees_part_of_a_write(tmp_path):
    cache, values = CacheFolder(tmp_path), [bytes([number]) * 2**18 for number in range(2)]
    cache.put(A, values[0])
    writers = [threading.Thread(target=lambda v=value: [cache.put(A, v) for _ in range(50)]) for value in values]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert cache.get(A) in values
    assert os.listdir(tmp_path) == [A]


def test_a_folder_that_cannot_be_written_is_reported_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = CacheFolder(tmp_path / "file" / "cache")
    for name in (A, B):
        cache.put(name, b"x")
        assert cache.get(name) is None
    assert len(caplog.messages) == 1 and "AUTOSHARD_CACHE_DIR" in caplog.text


def test_the_option_and_the_variable_name_the_folder(monkeypatch, tmp_path):
    assert cache_folder(None) is None  # the tests set the variable to os.devnull
    monkeypatch.setenv("AUTOSHARD_CACHE_DIR", "~/one")
    assert cache_folder(None) == cache_folder(True) == CacheFolder(Path.home() / "one")
    assert cache_folder(tmp_path).path == tmp_path and cache_folder(False) is None
    monkeypatch.delenv("AUTOSHARD_CACHE_DIR")
    assert cache_folder(None).path.name == "autoshard"
    for bad in ("", 3, b"bytes"):
        with refused("cache must be the path of a folder"):
            cache_folder(bad)
