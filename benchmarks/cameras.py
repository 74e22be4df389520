"""Which V predicts natural images best? Photographs are filmed by a simulated noisy camera.

In `pan` the camera moves over one photograph. In `table` it is fixed, and a piece of one photograph
is steered over another, under a light that flickers. Each V gets the same logs and the same M.

Latents of different Vs cannot be compared, and pixels favour a V that was trained on pixels. So the
main measure is of something that no V trains on: the true position, as read from M's predicted z
by the same nearest-neighbour rule. PSNR is given too, against frames without noise.
"""

import argparse
import itertools
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from measuring import RESULTS, report
from skimage import data

import worldmodels
from worldmodels.store.metrics import read_rows

SIDE = 64
STEPS = 24
LOG_SEEDS = range(10_000, 10_120)
READ_OUT_SEEDS = LOG_SEEDS[:60]
TEST_SEEDS = range(40)
SHOWN = 4  # frames, before M is on its own
HORIZONS = (1, 16)
NEIGHBOURS = 3
NOISE = 4  # of 255
KINDS = ("conv", "pretrained")
MEMORIES = {"ensemble": {}, "motion_lstm": {"run.rounds": 12}}  # which overfits sooner than that
FOLDER = Path("data/runs/cameras")


class Film(NamedTuple):
    frames: np.ndarray
    clean: np.ndarray
    actions: np.ndarray
    places: np.ndarray  # in pixels of a frame


class Pan:
    room = 96  # how far the position can go, in pixels of a frame
    speed = 6

    def __init__(self) -> None:
        side = SIDE + self.room + 1
        self.photograph = cv2.resize(data.astronaut(), (side, side), interpolation=cv2.INTER_AREA)

    def draw(self, place: np.ndarray) -> np.ndarray:
        return cv2.getRectSubPix(self.photograph, (SIDE, SIDE), (place + SIDE / 2).tolist())


class Table:
    room = 48
    speed = 4

    def __init__(self) -> None:
        piece = SIDE - self.room
        area = {"interpolation": cv2.INTER_AREA}
        self.background = cv2.resize(data.coffee()[:, 100:500], (SIDE, SIDE), **area)
        face = cv2.resize(data.chelsea()[20:280, 110:370], (piece, piece), **area)
        self.piece = np.dstack([face, np.full((piece, piece), 255)]).astype(np.float32)

    def draw(self, place: np.ndarray) -> np.ndarray:
        moved = cv2.warpAffine(self.piece, np.c_[np.eye(2), place], (SIDE, SIDE))
        return moved[..., :3] + self.background * (1 - moved[..., 3:] / 255)


SCENES = {"pan": Pan, "table": Table}


def film(scene: Pan | Table, seed: int) -> Film:
    """The position has momentum, and the light drifts and flickers by about a tenth."""
    rng = np.random.default_rng(seed)
    actions = rng.uniform(-1, 1, (STEPS // 4, 2)).repeat(4, 0).astype(np.float32)
    places = [rng.uniform(0, scene.room, 2)]
    velocity = np.zeros(2)
    for action in actions:
        velocity = (velocity + scene.speed * action) / 2
        places.append((places[-1] + velocity).clip(0, scene.room))
    clean = np.array([scene.draw(place) for place in places], np.float32)
    light = rng.uniform(0.85, 1.15) + rng.normal(0, 0.03, (len(clean), 1, 1, 1))
    clean = (clean * light).clip(0, 255)
    frames = (clean + rng.normal(0, NOISE, clean.shape)).round().clip(0, 255).astype(np.uint8)
    return Film(frames, clean, actions, np.array(places))


def films(scene: Pan | Table, seeds: range) -> Film:
    return Film(*map(np.array, zip(*(film(scene, seed) for seed in seeds), strict=True)))


def write_logs(scene: Pan | Table, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for seed in LOG_SEEDS:
        frames, _, actions, _ = film(scene, seed)
        np.savez(folder / f"{seed}.npz", obs=frames, action=actions)


def psnr(found: np.ndarray, wanted: np.ndarray) -> float:
    return round(float(10 * np.log10(255**2 / np.square(found - wanted).mean())), 1)


@torch.no_grad()
def score(run: Path, known: Film, test: Film) -> dict[str, float]:
    model = worldmodels.load_model(run)
    known_z = model.encode(known.frames).flatten(0, 1)
    known_places = known.places.reshape(-1, 2)
    state = model.observe(test.frames[:, :SHOWN], test.actions[:, : SHOWN - 1])
    future = model.imagine(state, test.actions[:, SHOWN - 1 :]).z
    row = {}
    for horizon in 0, *HORIZONS:
        z = future[:, horizon - 1] if horizon else state.z
        step = SHOWN - 1 + horizon
        nearest = torch.cdist(z, known_z).topk(NEIGHBOURS, largest=False).indices.numpy()
        missed = np.linalg.norm(known_places[nearest].mean(1) - test.places[:, step], axis=1)
        row[f"pixels_off_{horizon}"] = round(float(missed.mean()), 2)
        row[f"standard_error_{horizon}"] = round(float(missed.std(ddof=1) / len(missed) ** 0.5), 2)
        row[f"psnr_{horizon}"] = psnr(model.decode(z).numpy(), test.clean[:, step])
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    parser.add_argument("--memories", nargs="+", choices=MEMORIES, default=["ensemble"])
    arguments = parser.parse_args()
    rows = {(x["scene"], x["memory"], x["kind"]): x for x in read_rows(RESULTS / "cameras.csv")}
    for name in arguments.scenes:
        scene = SCENES[name]()
        logs = FOLDER / f"{name}-logs"
        write_logs(scene, logs)
        known, test = films(scene, READ_OUT_SEEDS), films(scene, TEST_SEEDS)
        for memory, kind in itertools.product(arguments.memories, arguments.kinds):
            run = FOLDER / f"{name}-{memory}-{kind}"
            settings = {"vae_training.kind": kind, "rnn_training.kind": memory, "run.report": False}
            worldmodels.run(logs, run, overrides=settings | MEMORIES[memory], workers=1, quiet=True)
            row = {"scene": name, "memory": memory, "kind": kind}
            rows[name, memory, kind] = row | score(run, known, test)
            report("cameras", [rows[key] for key in sorted(rows)])


if __name__ == "__main__":
    main()
