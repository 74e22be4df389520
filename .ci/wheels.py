"""Checks, from the index's metadata alone, that `make run` needs no compiler on other systems.

Arguments name extras to check as well, such as `all`.
"""

import ast
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from declared import ROOT, requirements

PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
ARM_LINUX = "aarch64-manylinux_2_28"
PLATFORMS = ["x86_64-manylinux_2_28", "x86_64-pc-windows-msvc", "aarch64-apple-darwin", ARM_LINUX]


def index_of_pip() -> str:
    """uv does not read pip's configuration."""
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings = dict(line.split("=", 1) for line in listed.splitlines())
    for section in ":env:", "install", "global":
        if url := settings.get(f"{section}.index-url"):
            return ast.literal_eval(url)
    return "https://pypi.org/simple"


def problem(python: str, platform: str, environment: dict[str, str]) -> str:
    """Why the package cannot be installed there, or nothing if it can."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "-c", "constraints.txt"]
    command += ["--python-version", python, "--python-platform", platform]
    command += ["--only-binary", ":all:", "--no-annotate", "--no-python-downloads"]
    wanted = "\n".join(map(str, requirements(extras=sys.argv[1:])))
    result = subprocess.run(
        command, input=wanted, cwd=ROOT, env=environment, capture_output=True, text=True
    )
    if result.returncode:
        return result.stderr
    # A marker that is too strict would resolve, and leave `make run` without CarRacing.
    if python != "3.14" and platform != ARM_LINUX and "\nbox2d==" not in result.stdout:
        return "Box2D is left out, though it has a wheel there."
    return ""


def main() -> None:
    environment = os.environ | {
        "UV_DEFAULT_INDEX": index_of_pip(),
        "MACOSX_DEPLOYMENT_TARGET": "14.0",
    }
    systems = list(itertools.product(PYTHONS, PLATFORMS))
    # The time goes in waiting for the index.
    with ThreadPoolExecutor(len(systems)) as pool:
        problems = list(pool.map(lambda system: problem(*system, environment), systems))
    for (python, platform), found in zip(systems, problems, strict=True):
        print(f"Python {python} on {platform}: {found or 'wheels'}")
    if any(problems):
        sys.exit(1)


if __name__ == "__main__":
    main()
