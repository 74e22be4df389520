"""Frames beside what V makes of them."""

from pathlib import Path

import numpy as np
import torch

from worldmodels.models.vae import VAE
from worldmodels.plots.canvas import as_pictures, grid, save_figure


class Reconstructions:
    def __init__(self, states: np.ndarray, folder: Path) -> None:
        self._states, self._folder = states[:10], folder

    @torch.no_grad()
    def on_epoch_end(self, model: VAE, name: str) -> Path:
        z, _ = model.encode(torch.from_numpy(self._states).to(model.scale.device))
        pairs = self._states, model.decode(z).cpu().numpy()
        cells = np.stack([as_pictures(states, model) for states in pairs])
        figure = grid(cells, ["real", "reconstructed"], [], f"V on held-out states: {name}")
        return save_figure(self._folder / f"{name}.png", figure)
