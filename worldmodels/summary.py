"""`wm info`: what a file holds, and what a replay buffer would count in it."""

from pathlib import Path
from typing import Any

import numpy as np

from worldmodels.inspection import describe
from worldmodels.replay.ledger import Ledger
from worldmodels.store import layout, parts
from worldmodels.store.recording import PathLike, Recording


def info(path: PathLike) -> dict[str, Any]:
    """What a file holds, counting what an interrupted command saved. Reads all, changes nothing."""
    path = Path(path).expanduser()
    described = describe(path)
    if described["format_version"] < layout.COLUMNS_VERSION:
        return described
    ledger, lengths, scores = Ledger(), [], []
    for piece in parts.pieces(path):
        with Recording(piece) as file:
            counted = 0
            if file.counters is not None:
                ledger, counted = Ledger.from_json(file.counters, piece)
            for index in range(len(file)):
                episode = file.episode(index, np.empty(0))
                lengths.append(len(episode))
                scores.append(float(np.nan_to_num(episode.score)))
                if index >= counted:
                    ledger.count(episode.label("agent"), episode.label("version"), scores[-1])
    return described | {"replay": ledger.statistics(lengths, scores)}
