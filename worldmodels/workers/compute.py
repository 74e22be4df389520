"""Where a command's work is done."""

from dataclasses import dataclass, field

import torch

from worldmodels.workers import Workers

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Compute:
    workers: Workers = field(default_factory=lambda: Workers(1))
    device: torch.device = CPU

    def for_networks(self) -> "Compute":
        """Who converts and dreams, and on what. An accelerator is this process's alone."""
        if self.device.type == "cpu" or self.workers.remote:
            return Compute(self.workers)
        return Compute(device=self.device)
