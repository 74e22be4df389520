"""How many of the shipped viewers' dreams keep a road, or a monster, in view.

The agent plays each dream, which runs on past any ending. What is in view is judged from the frames
alone, and real episodes are judged in the same way, as a control.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
from measuring import RESULTS, report
from PIL import Image
from torch import Tensor, nn

from worldmodels import seeding
from worldmodels.dreams.dream import imagine
from worldmodels.envs.simulator import Simulator
from worldmodels.models import checkpoints
from worldmodels.runs.lookup import find_run
from worldmodels.runs.viewer import Viewer, whole_frames
from worldmodels.store.metrics import read_rows

STEPS = 500
LOST_AFTER = 10  # steps in a row without it: about a second
LEAST_ROAD = 0.05  # of the scene, above the gauges
LEAST_PIXELS = 5  # of a monster, or of a fireball
DOOM_THINGS = ("DoomImp", "DoomImpBall")
Judge = Callable[[Tensor], Tensor]  # from frames [B, ...] to what is in view, [B, things]


def road_in_view(frames: Tensor) -> Tensor:
    scene = frames[:, : frames.shape[1] * 7 // 8].float()
    grey = (scene.amax(-1) - scene.amin(-1) < 12) & ((scene.mean(-1) - 105).abs() < 15)
    return grey.float().mean((1, 2))[:, None] > LEAST_ROAD


def labelled_doom(viewer: Viewer, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Real frames, with the engine's own masks of the monsters and of the fireballs."""
    height, width, _ = shape = viewer.vae.state_shape
    with Simulator(whole_frames(viewer.run.env, shape)) as game:
        engine = game.env.unwrapped
        engine.game.set_labels_buffer_enabled(True)
        seeds = iter(seeding.VALIDATION_SEEDS)
        ending = True
        for _ in range(count):
            if ending is not None:
                agent, frame = viewer.onlooker(1), game.reset(next(seeds))
            labels = engine.state.labels
            values = [[x.value for x in labels if x.object_name == name] for name in DOOM_THINGS]
            masks = np.stack([np.isin(engine.state.labels_buffer, x) for x in values], -1)
            yield (
                frame,
                cv2.resize(masks.astype("f"), (width, height), interpolation=cv2.INTER_AREA),
            )
            action = agent.act(frame[None], np.arange(1))[0]
            frame, _, ending = game.step(action.astype(int))


def doom_judge(viewer: Viewer, count: int) -> Judge:
    """A small network that has learned the masks from real frames, and has never seen a dream."""
    frames, masks = (
        torch.from_numpy(np.stack(x)) for x in zip(*labelled_doom(viewer, count), strict=True)
    )
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 24, 5, padding=2), nn.ReLU()]
    for reach in 2, 3:
        layers += [nn.Conv2d(24, 24, 3, padding=reach, dilation=reach), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Conv2d(24, len(DOOM_THINGS), 1))
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)

    def logits(frames: Tensor) -> Tensor:
        return network(frames.permute(0, 3, 1, 2) / 32 - 2).permute(0, 2, 3, 1) - 4

    def judge(frames: Tensor) -> Tensor:
        return (logits(frames) > 0).sum((1, 2)) >= LEAST_PIXELS

    taught = count * 3 // 4
    for rows in torch.randint(taught, (count // 2, 16)):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits(frames[rows]), masks[rows]).backward()
        optimiser.step()
    network.requires_grad_(False)
    truth = (masks[taught:] > 0.5).sum((1, 2)) >= LEAST_PIXELS
    found = judge(frames[taught:])
    print(f"{DOOM_THINGS} in {truth.sum(0).tolist()} of {len(truth)} held-out frames:", end=" ")
    print(f"{(truth & ~found).sum(0).tolist()} missed, {(found & ~truth).sum(0).tolist()} imagined")
    return judge


@torch.inference_mode()
def dreamt(viewer: Viewer, count: int, steps: int, seed: int) -> Tensor:
    """Frames `[B, T, ...]`."""
    vision, memory = (
        checkpoints.place(x, torch.device("cpu")) for x in (viewer.vae, viewer.memory)
    )
    agent = viewer.onlooker(count)
    frames = []

    def policy(t: int, features: Tensor) -> Tensor:
        frames.append(vision.decode(features[:, : memory.latent_dim]))
        actions = agent.act(frames[-1].contiguous().numpy(), np.arange(count))
        return torch.tensor(actions)

    starts = viewer.openings.take(np.arange(count) % len(viewer.openings.z))
    noise = viewer.sampling(None).noise(memory, count, steps, seeding.generator(seed))
    imagine(memory, policy, starts, noise)
    return torch.stack(frames, 1)


def figures(episodes: list[Tensor], judge: Judge) -> dict[str, object]:
    seen = [judge(frames) for frames in episodes]
    kept = [bool(x[:, 0].unfold(0, LOST_AFTER, 1).any(1).all()) for x in seen]
    shares = torch.cat(seen).float().mean(0).tolist()
    row = {"episodes": len(seen), "steps": sum(map(len, seen)), "kept": sum(kept)}
    names = "frames_with_it", "frames_with_fireball"
    return row | {name: round(share, 3) for name, share in zip(names, shares, strict=False)}


def save_sheet(frames: Tensor, path: Path) -> None:
    """A row for each of the first dreams, from its start to its end."""
    times = np.linspace(0, frames.shape[1] - 1, 12).round().astype(int)
    rows = frames[:8, times].permute(0, 2, 1, 3, 4).flatten(2, 3).flatten(0, 1)
    Image.fromarray(rows.numpy()).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["carracing", "takecover"])
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--dreams", type=int, default=20)
    parser.add_argument("--sheets", type=Path, help="a folder for pictures of the dreams")
    options = parser.parse_args()
    for name in options.names:
        viewer = Viewer(find_run(name))
        judge = road_in_view if name == "carracing" else doom_judge(viewer, 3000)
        # CarRacing opens with a zoom, which dreams skip.
        real = [x.states[20:] for x in viewer.played(range(10), STEPS, fast=True)]
        control = figures([torch.from_numpy(x) for x in real], judge)
        frames = dreamt(viewer, options.dreams, STEPS, options.seed)
        rows = [row for row in read_rows(RESULTS / "dreams.csv") if row["game"] != name]
        rows.append({"game": name, "world": "real"} | control)
        rows.append({"game": name, "world": "dream"} | figures(list(frames), judge))
        if options.sheets:
            save_sheet(frames, options.sheets / f"{name}.png")
        report("dreams", rows)


if __name__ == "__main__":
    main()
