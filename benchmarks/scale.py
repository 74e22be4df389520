"""Time and peak memory of every stage at 200,000 and at 2,000,000 frames.

The environment is cheap and the networks are small, so that the handling of data shows. V and M
each make one full pass.
"""

import argparse
import tempfile
from pathlib import Path

from measuring import measure, report

STEPS = 250
CONFIG = f"""
[general]
game_name = "worldmodels/Sokoban-v0"
state_shape = [28, 28, 3]
max_episode_steps = {STEPS}
# Too crowded for random play to solve, so that nearly every episode has the same length.
env_kwargs = {{ boxes = 4 }}

[vae_training]
channels = 2
batch_size = 256
epochs = 1

[rnn_training]
hidden_units = 32
n_gaussians = 1
epochs = 1

[es_training]
epochs = 20
components = 8
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, nargs="+", default=[200_000, 2_000_000])
    rows: list[dict[str, object]] = []
    for frames in parser.parse_args().frames:
        with tempfile.TemporaryDirectory() as scratch:
            config, run = Path(scratch, "scale.toml"), Path(scratch, "run")
            config.write_text(CONFIG)
            common = ["-c", config, "-d", run, "--quiet"]
            for command in [
                ["record", "-n", frames // STEPS, *common],
                *([stage, *common] for stage in ("train-vae", "convert", "train-mem", "train-es")),
                ["info", run / "rollouts.h5"],
            ]:
                seconds, peak, stdout = measure(*command)
                cost = {"seconds": round(seconds, 1), "peak_mb": round(peak)}
                rows.append({"stage": command[0], "frames": frames, **cost})
                print(rows[-1], flush=True)
            print(stdout)
    report("scale", rows)


if __name__ == "__main__":
    main()
