"""What a job shows while it waits for its first clip, in a log and in a terminal."""

import io
import logging
import re
import sys
from types import SimpleNamespace

import pytest

from raypipe.distributed import quiet
from raypipe.errors import warn
from raypipe.job import progress
from raypipe.job.progress import Progress, stage
from tests.support.jobs import wait_for


@pytest.fixture
def screen_of(monkeypatch):
    """Gives a function that replaces stderr, as pytest puts its own back after a fixture."""
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.01)

    def screen_of(is_terminal):
        screen = io.StringIO()
        screen.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stderr", screen)
        return screen

    return screen_of


def visible_lines(screen):
    """Return what a terminal is left with, where a carriage return lets text be overwritten."""
    lines = []
    for written in screen.getvalue().split("\n"):
        line = ""
        for part in written.split("\r"):
            line = part + line[len(part) :]
        lines.append(re.sub(r" \(\d+ s\)", "", line.strip()))
    return list(filter(None, lines))


def pool_at(name):
    pool = SimpleNamespace(name=name, counts={})
    pool.stage = lambda: pool.name
    pool.unfinished_counts = lambda: pool.counts
    return pool


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_stages_come_before_any_figures(screen_of, is_terminal):
    screen = screen_of(is_terminal)
    pool = pool_at("Waiting for a node")
    with Progress(10, True, pool) as shown:
        wait_for(lambda: visible_lines(screen) == ["Waiting for a node"], "the first stage", 20)
        pool.name = "Loading"
        wait_for(lambda: visible_lines(screen)[-1] == "Loading", "the second stage", 20)
        assert "%" not in screen.getvalue()
        pool.counts = {0: (3, 1)}
        wait_for(lambda: "3/10 clips" in screen.getvalue(), "the figures", 20)
        shown.finish_task(0, 10, 2)
    assert "?" not in screen.getvalue()
    *earlier, last = visible_lines(screen)
    assert re.match(r"100%.* 10/10 clips, +[\d.]+ clips/s, 2 failed", last)
    if is_terminal:
        assert not earlier
    else:
        assert earlier[:2] == ["Waiting for a node", "Loading"]
        assert "\r" not in screen.getvalue()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_stage_is_shown_only_if_it_lasts(screen_of, monkeypatch, is_terminal):
    screen = screen_of(is_terminal)
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    with stage("Short", True):
        pass
    with stage("Long", True):
        clock.seconds = 12
        wait_for(lambda: "Long (12 s)" in screen.getvalue(), "the stage", 20)
        clock.seconds = 50
        wait_for(lambda: "Long (50 s)" in screen.getvalue(), "a reminder", 20)
    assert visible_lines(screen) == ([] if is_terminal else ["Long", "Long"])


def test_nothing_is_shown_without_progress(screen_of):
    screen = screen_of(False)
    with stage("Starting", False, at_once=True), Progress(1, False, pool_at("Waiting")) as shown:
        shown.finish_task(0, 1, 0)
        shown.say("The size")
    assert not screen.getvalue()


def test_a_warning_gets_a_line_of_its_own(screen_of, monkeypatch):
    screen = screen_of(True)
    monkeypatch.setattr(logging.getLogger("raypipe"), "handlers", [logging.StreamHandler(screen)])
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 60)
    with stage("Reading a very long manifest", True, at_once=True):
        warn("a doubt")
        assert visible_lines(screen) == ["raypipe: a doubt", "Reading a very long manifest"]


def test_a_stage_is_seen_while_ray_s_messages_are_dropped(capfd, monkeypatch):
    monkeypatch.setattr(sys, "stderr", sys.__stderr__)
    with (
        quiet.spare_stderr() as stream,
        quiet.stderr_closed(),
        stage("Starting Ray", True, at_once=True, stream=stream),
    ):
        print("a false alarm", file=sys.stderr, flush=True)
    assert capfd.readouterr().err == "Starting Ray\n"
