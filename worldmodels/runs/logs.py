"""A run's tables of metrics."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from worldmodels.config.schema import Config
from worldmodels.store import metrics
from worldmodels.store.tensorboard import TensorBoard


class Logs:
    def __init__(self, run_dir: Path, config: Config) -> None:
        self._run_dir = run_dir
        self._config = config
        self._board: TensorBoard | None = None

    def path(self, name: str) -> Path:
        config = self._config
        folders = {"vae": config.vae_training.logs_dir, "memory": config.rnn_training.logs_dir}
        folder = (folders | {"timing": "logs"}).get(name, config.es_training.logs_dir)
        return self._run_dir / Path(folder).expanduser() / f"{name}.csv"

    def rows(self, name: str) -> list[dict[str, str]]:
        return metrics.read_rows(self.path(name))

    def add(self, name: str, rows: Sequence[Mapping[str, object]], key: Sequence[str]) -> None:
        """TensorBoard's step is the row's number in its table."""
        count = metrics.write_rows(self.path(name), rows, key)
        if self._board is not None:
            for step, row in enumerate(rows, count - len(rows) + 1):
                self._board.add(name, step, row)

    @contextmanager
    def mirroring(self) -> Iterator[None]:
        """Log to TensorBoard too, starting with whatever was logged before it was switched on."""
        folder = self._run_dir / "logs" / "tensorboard"
        tables = "vae", "memory", "actor_critic", "controller", "rounds", "learning", "games"
        with TensorBoard(folder) as self._board:
            for name in () if folder.exists() else tables:
                for step, row in enumerate(self.rows(name), 1):
                    self._board.add(name, step, row)
            yield
