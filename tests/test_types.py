"""What mypy tells a user of the package."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.toy import ROOT

SCRIPT = """\
import worldmodels
from worldmodels import load_config

worldmodels.load_agent("carracing").reset()
worldmodels.load_agent(3)  # arg-type
worldmodels.load_agent("carracing").fly()  # attr-defined
worldmodels.lode_agent("carracing")  # attr-defined
worldmodels.replay.Nothing  # attr-defined
rounds: str = load_config("tiny").run.rounds  # assignment
version: str = worldmodels.__version__
"""
# Reading the large libraries would take mypy a minute.
SETTINGS = """\
[mypy]
follow_imports = silent
no_site_packages = true
ignore_missing_imports = true
"""


def test_mypy_catches_a_users_wrong_calls_and_no_right_one():
    Path("script.py").write_text(SCRIPT)
    Path("mypy.ini").write_text(SETTINGS)
    command = [sys.executable, "-m", "mypy", "script.py"]
    environment = os.environ | {"MYPYPATH": str(ROOT)}
    printed = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    found = re.findall(r"^script.py:(\d+): error: .*\[(.+)\]$", printed, re.MULTILINE)
    expected = [
        (str(number), line.partition("# ")[2])
        for number, line in enumerate(SCRIPT.splitlines(), start=1)
        if "# " in line
    ]
    assert found == expected, printed
