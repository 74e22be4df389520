"""Real windows on a virtual screen, with real key presses."""

import json
import os
import re
import shutil
import subprocess
import time

import pytest

from tests.toy import start, wm
from worldmodels.store import weights


@pytest.fixture
def screen(monkeypatch):
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("needs Xvfb and xdotool")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        monkeypatch.setenv("DISPLAY", f":{server.stdout.readline().strip()}")
        monkeypatch.setenv("SDL_VIDEODRIVER", "x11")
        started = []
        yield lambda *arguments: started.append(start(*arguments)) or started[-1]
        for process in (*started, server):
            process.terminate()
            process.wait()


def xdotool(*arguments):
    return subprocess.run(["xdotool", *arguments], capture_output=True, text=True).stdout


def wait_for(process, pattern):
    """The window's title, which repeats its status line, once it matches."""
    title, deadline = "", time.monotonic() + 40
    while not (match := re.search(pattern, title)):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline, title
        time.sleep(0.02)
        title = xdotool("search", "--class", ".", "getwindowname")
    xdotool("search", "--class", ".", "windowfocus", "--sync")
    return match


@pytest.mark.slow
def test_the_keyboard_plays_inside_the_dream(screen, finished):
    agent = weights.load(finished / "agent.safetensors", "agent")
    agent.arrays["memory.outcome_head.2.bias"][1] = -99  # the dream never ends
    agent.arrays["memory.outcome_head.2.weight"][0] *= 100  # and each action has its own reward
    weights.save(finished / "agent.safetensors", agent)
    keys = ["--set", "play.keys.left=0", "--set", "play.keys.right=3"]
    game = screen("dream", "--play", "-d", finished, "--temperature", 0, *keys)
    wait_for(game, "dream 1, step 0, .* temperature 0.00: you play")
    xdotool("key", "Left")
    left = wait_for(game, r"step 1, return (\S+),")[1]
    xdotool("key", "plus", "plus", "minus")
    wait_for(game, "step 1, .* temperature 0.10")
    xdotool("key", "Tab")
    wait_for(game, r"step \d\d+, .* the agent plays")
    xdotool("key", "Tab")
    wait_for(game, "you play")
    xdotool("key", "r")
    wait_for(game, "dream 2, step 0, return 0.0")
    xdotool("keydown", "Right")
    wait_for(game, r"dream 2, step \d\d")
    xdotool("keyup", "Right", "key", "Escape")
    assert game.wait(60) == 0

    again = screen("dream", "--play", "-d", finished, "--temperature", 0, *keys)
    wait_for(again, "dream 1, step 0, .* you play")
    xdotool("key", "Right")
    assert wait_for(again, r"step 1, return (\S+),")[1] != left


@pytest.mark.slow
def test_rendering_scores_the_same_and_can_be_stopped(screen, finished):
    options = ["eval", "-d", finished, "--json", "--workers", 1]
    shown = screen(*options, "--render", "-n", 5000)
    wait_for(shown, r"Counting, seed [1-9]")
    xdotool("key", "Escape")
    result = json.loads(shown.communicate(timeout=60)[0])
    assert 1 <= result["episodes"] < 5000
    assert json.loads(wm(*options, "-n", result["episodes"]).stdout) == result


@pytest.mark.slow
@pytest.mark.skipif(os.uname().sysname != "Linux", reason="elsewhere there is always a display")
@pytest.mark.parametrize("command", [["dream", "--play"], ["eval", "--render"]])
def test_with_no_display_it_says_so(finished, monkeypatch, command):
    for name in "DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "SDL_VIDEODRIVER":
        monkeypatch.delenv(name, raising=False)
    result = wm(*command, "-d", finished)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: There is no display")
