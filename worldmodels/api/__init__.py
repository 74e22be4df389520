"""Each command as a function.

All take `config` (a preset's name, a file, a dict or a `Config`; by default the folder's own),
`run_dir` (by default `data/runs/<config name>`) and the keyword `Options`.
"""

from worldmodels.api.exchange import export_keras, export_minari, export_onnx, import_data
from worldmodels.api.training import (
    convert,
    reanalyse,
    record,
    run,
    train_ac,
    train_alphazero,
    train_c51,
    train_es,
    train_mem,
    train_muzero,
    train_vae,
)
from worldmodels.api.using import compare, dream, evaluate, init, play_game, predict, report
from worldmodels.runs.open import Options

__all__ = [
    "Options",
    "compare",
    "convert",
    "dream",
    "evaluate",
    "export_keras",
    "export_minari",
    "export_onnx",
    "import_data",
    "init",
    "play_game",
    "predict",
    "reanalyse",
    "record",
    "report",
    "run",
    "train_ac",
    "train_alphazero",
    "train_c51",
    "train_es",
    "train_mem",
    "train_muzero",
    "train_vae",
]
