"""The tutorial's own text is run, with fewer episodes and less training."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import worldmodels
from tests.toy import ROOT, printed_by

SMALLER = {
    "10_300": "10_004",
    "20_020": "20_001",
    "held_out.h5 -d push": "held_out.h5 -d push --horizon 2",
    "-n 50": "-n 1 --workers 1",
    "wm run push.h5": "wm run push.h5 --workers 1 --set run.rounds=1 --set run.report=false "
    "--set vae_training.steps_per_epoch=10 --set rnn_training.steps_per_epoch=20 "
    "--set ac_training.updates=20 --set rnn_training.epochs=1",
}


@pytest.mark.slow
def test_the_tutorial_leads_from_videos_to_onnx(monkeypatch, tmp_path):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    for text, smaller in SMALLER.items():
        assert text in page
        page = page.replace(text, smaller)
    monkeypatch.syspath_prepend(tmp_path)
    printed = []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if code.startswith("# push.py"):
            Path("push.py").write_text(code)
            subprocess.run([sys.executable, "push.py"], check=True)
        elif language == "sh":
            commands = [shlex.split(line) for line in code.splitlines() if line.startswith("wm")]
            printed += [printed_by(*command[1:]) for command in commands]
        elif "onnxruntime" not in code:
            exec(code, {})
        else:
            blocked = "import sys; sys.modules.update(torch=None, worldmodels=None)\n"
            script = f"{blocked}{code}print(*env.hand)"
            robot = subprocess.check_output([sys.executable, "-c", script], text=True)
    *_, errors, steered, planned, _ = printed
    assert "PSNR" in errors and "success rate" in steered and "success rate" in planned
    env, agent = sys.modules.pop("push").Push(), worldmodels.load_agent("push")
    frame, total = env.reset(seed=0)[0], 0
    for _ in range(40):
        frame, reward, *_ = env.step(agent.act(frame))
        total += reward
    assert list(map(float, robot.split()[-3:])) == pytest.approx([total, *env.hand], abs=0.02)
