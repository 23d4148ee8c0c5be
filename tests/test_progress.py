"""Slow work says what it is doing: in place on a terminal, and otherwise in the log."""

import io
import logging
import sys
import time

import pytest

from autoshard import progress


@pytest.fixture
def stderr(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    return io.StringIO()


def work(monkeypatch, stream, has_shown, patience=10):
    monkeypatch.setattr(sys, "stderr", stream)
    with progress.Progress(phase="solve"):
        deadline = time.monotonic() + patience
        while not has_shown() and time.monotonic() < deadline:
            time.sleep(0.01)


def test_a_terminal_gets_one_line_that_is_rewritten(stderr, monkeypatch, caplog):
    stderr.isatty = lambda: True
    work(monkeypatch, stderr, stderr.getvalue)
    assert "\r\033[Kautoshard: planning (solving)" in stderr.getvalue() and "\n" not in stderr.getvalue()
    assert not caplog.records


def test_the_scripts_handlers_get_repeated_lines(stderr, monkeypatch, caplog):
    work(monkeypatch, stderr, lambda: len(caplog.records) > 1)
    assert {(record.name, record.levelname) for record in caplog.records} == {("autoshard", "INFO")}
    assert "planning (solving)" in caplog.messages[1] and not stderr.getvalue()


def test_a_script_that_sets_up_no_logging_gets_them_on_stderr(stderr, monkeypatch):
    monkeypatch.setattr(logging.getLogger("autoshard"), "propagate", False)
    work(monkeypatch, stderr, stderr.getvalue)
    assert stderr.getvalue().startswith("autoshard: planning (solving) (") and "\r" not in stderr.getvalue()


def test_the_loggers_level_silences_them(stderr, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("autoshard"), "level", logging.WARNING)
    work(monkeypatch, stderr, lambda: caplog.records, patience=0.2)
    assert not caplog.records and not stderr.getvalue()
