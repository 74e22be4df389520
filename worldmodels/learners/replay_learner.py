"""The rounds of C51, MuZero and AlphaZero: a few episodes, then the batches that they pay for."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

from worldmodels import seeding
from worldmodels.agents.budget import Budget
from worldmodels.agents.recorder import recording_task
from worldmodels.agents.validation import Candidate
from worldmodels.config.roles import Affects
from worldmodels.config.schema import Config
from worldmodels.envs.games import is_self_play
from worldmodels.errors import WorldModelsError
from worldmodels.learners.algorithm import Algorithm
from worldmodels.learners.experience import Experience
from worldmodels.models import checkpoints, descent
from worldmodels.models.train_state import Optimiser, TrainState
from worldmodels.progress import bar, log
from worldmodels.replay.training_buffer import TrainingBuffer
from worldmodels.runs.folder import RunFolder
from worldmodels.store import weights
from worldmodels.weights import Weights, prefixed
from worldmodels.workers.threads import torch_threads

SAVE_EVERY_SECONDS = 15
WAIT_SECONDS = 0.2  # for a pipe, when nobody else plays
RECORDED_AT_ONCE = 8  # episodes, when nobody plays
MAX_GRADIENT = 10.0
DIVERGED = 200  # times the first loss


class ReplayLearner:
    def __init__(self, run: RunFolder, warm_start: Sequence[Path], pipe: Path | None) -> None:
        config = run.config
        settings = config.learning
        if settings.frames is None and settings.games is None:
            raise WorldModelsError("Set a limit: learning.frames or learning.games.")
        task = recording_task(config, run.env, run.rollouts)
        self.run = run
        self._algorithm: Algorithm = resolve_name(config.method.algorithm)(
            config, task, run.compute
        )
        if not (settings.episodes or pipe or run.finished or settings.limit_reached(0, 0)):
            raise WorldModelsError(
                "With learning.episodes = 0 nobody plays, so the limit must be 0, or add --ingest."
            )
        self._experience = Experience(run, task, self._algorithm.action_set, warm_start, pipe)
        replay = config.replay
        keys = Config.keys_for(Affects.BUFFER)
        layout = {key: value for key, value in replay if f"replay.{key}" in keys}
        self._buffer = TrainingBuffer(
            levels=config.general.levels,
            alpha=replay.alpha if replay.sampling == "priority" else 0,
            views=task.views,
            past_actions=self._algorithm.unrolls,
            **layout,
        )
        self._layout = seeding.fingerprint(layout)
        self._unit = "games" if settings.frames is None else "frames"
        self._new_episodes = 0
        self._batches = 0
        self._owed = 0.0  # batches that the played steps have paid for
        self._validated = -1  # batches, at the last validation
        self._first_loss = 0.0
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])  # since the last row
        self._games: list[dict[str, object]] = []
        self._save_at = 0.0

    @contextmanager
    def opened(self) -> Iterator[None]:
        config = self.run.config
        saved = self.run.learning_state
        with torch_threads(config.learning.threads):
            self._build(saved)
            with self._experience:
                if saved is not None:
                    self._resume(saved)
                self._write()  # so that other processes have an agent to play with
                total = getattr(config.learning, self._unit)
                done = getattr(self._experience, self._unit)
                with bar(config.run.learner, total, self._unit, done) as self._progress:
                    yield
                if not self._batches and self._experience.taken:
                    log.warning("Nothing was trained. Lower replay.min_steps, or raise the limits.")
                self._write()

    @property
    def finished(self) -> bool:
        return not self._has_episodes_to_come and self._validated == self._batches

    def play(self) -> None:
        settings = self.run.config.learning
        experience = self._experience
        if experience.waiting:
            episodes = experience.next_recorded(settings.episodes or RECORDED_AT_ONCE)
        elif not self._has_episodes_to_come:
            episodes = []
        elif settings.episodes:
            agent = self._algorithm.agent(self._batches)
            episodes = experience.play(agent, settings.episodes) + experience.ingest(0)
        else:
            episodes = experience.ingest(WAIT_SECONDS)
        frames = experience.frames - sum(len(x) for x in episodes if not x.source) * self._repeat
        for number, episode in enumerate(episodes, experience.taken - len(episodes) + 1):
            self._buffer.add(self._algorithm.prepare(episode))
            frames += 0 if episode.source else len(episode) * self._repeat
            row = {"game": number, "frames": frames, "steps": len(episode), "return": episode.score}
            labels = {name: episode.label(name) for name in ("level", "agent", "version")}
            self._games.append({**row, **labels})
            self._note("play_return", episode.score)
        self._new_episodes = len(episodes)
        self._owed += sum(map(len, episodes)) * settings.replay_ratio / settings.batch_size
        self._progress.update(getattr(experience, self._unit) - self._progress.n)

    def update_model(self) -> None:
        """One loss trains the model, the values and the policy."""
        replay = self.run.config.replay
        enough_steps = max(min(replay.min_steps, replay.capacity // 4), 1)
        if len(self._buffer) < enough_steps or self._experience.taken < replay.min_games:
            return
        self._algorithm.after_play(self._buffer, self._new_episodes, self._batches)
        rng = seeding.generator(self.run.seed, "batches", self._batches)
        while self._owed >= 1:
            figures = self._algorithm.loss(self._buffer, rng)
            for name, figure in figures.items():
                self._note(name, figure.item())
            self._check_loss(figures["loss"].item())
            self._train_state.learning_rate = self._rate()
            self._train_state.step(figures["loss"])
            self._batches += 1
            self._owed -= 1
            self._algorithm.after_batch(self._batches)

    def update_policy(self) -> Candidate | None:
        run = self.run
        period = run.config.learning.validate_every
        is_due = self._batches // period > max(self._validated, 0) // period
        is_last = not self._has_episodes_to_come and self._validated != self._batches
        if not (is_due or is_last):
            return None
        games = self._experience.games
        frames = self._experience.frames
        row: dict[str, object] = {"batches": self._batches, "games": games, "frames": frames}
        row["learning_rate"] = self._rate()
        row |= {name: total / count for name, (total, count) in sorted(self._sums.items())}
        row["times_sampled"] = self._buffer.statistics()["sampled_before_eviction"]
        self._sums.clear()
        self._validated = self._batches
        self._save_at = 0.0
        # Winning against itself would only show that it is weak in the other seat.
        plays_itself = is_self_play(run.eval_env.game_name, run.eval_env.env_kwargs)
        budget = Budget(0 if plays_itself else run.config.learning.validation_episodes)
        agent = self._algorithm.agent(self._batches)
        return Candidate(agent, budget, f"{frames:,} frames, {games:,} games", row)

    def save(self) -> None:
        """Its rounds are too short for each to be written."""
        if time.monotonic() >= self._save_at:
            self._write()

    @property
    def _repeat(self) -> int:
        return self.run.config.general.action_repeat

    @property
    def _has_episodes_to_come(self) -> bool:
        experience = self._experience
        reached = self.run.config.learning.limit_reached(experience.games, experience.frames)
        return bool(experience.waiting) or not reached

    def _build(self, saved: Weights | None) -> None:
        run = self.run
        algorithm = self._algorithm
        with descent.seeded(seeding.derive(run.seed, "network")):
            algorithm.build(saved)
        for key, size in algorithm.sizes.items():
            if saved is not None and (stored := saved.meta["model"].get(key, 0)) != size:
                raise WorldModelsError(
                    f"The network in {saved.origin} has {key} = {stored}, not {size}.\n"
                    "Keep the old setting, or start a new run folder with -d."
                )
        checkpoints.place(algorithm.networks, run.compute.device)
        settings = run.config.learning
        optimiser = Optimiser(
            settings.learning_rate,
            eps=1e-5,
            weight_decay=settings.weight_decay,
            max_gradient=MAX_GRADIENT,
        )
        self._train_state = TrainState(algorithm.online, optimiser, run.compute.device)

    def _check_loss(self, loss: float) -> None:
        if not self._batches:
            self._first_loss = loss
        if not loss < DIVERGED * (self._first_loss + 1):
            raise WorldModelsError(
                f"Training diverged in batch {self._batches + 1}. The last saved state is "
                "untouched.\nLower learning.learning_rate, and check the observations for NaN."
            )

    def _rate(self) -> float:
        """The learning rate times max(d^k, floor), after k thousand batches."""
        settings = self.run.config.learning
        decay = settings.rate_decay ** (self._batches / 1000)
        return settings.learning_rate * max(decay, settings.rate_floor)

    def _note(self, name: str, value: float) -> None:
        self._sums[name][0] += value
        self._sums[name][1] += 1

    def _write(self) -> None:
        """The episodes go first: a state must never count one that is not on disk."""
        experience = self._experience
        experience.save()
        self.run.logs.add("games", self._games, key=["game"])
        self._games.clear()
        agent = self._algorithm.agent(self._batches)
        weights.save(self.run.latest, agent)
        arrays = prefixed("networks", checkpoints.arrays_of(self._algorithm.networks))
        arrays |= self._algorithm.extra_arrays
        arrays |= self._train_state.optimiser_arrays()
        arrays |= prefixed("buffer", self._buffer.changes())
        meta = agent.meta | {"layout": self._layout, "sums": self._sums, "owed": self._owed}
        meta |= {name: getattr(experience, name) for name in ("taken", "games", "frames")}
        meta |= {"batches": self._batches, "validated": self._validated}
        meta["first_loss"] = self._first_loss
        weights.save(self.run.learner_state, Weights("learning", arrays, meta))
        self._save_at = time.monotonic() + SAVE_EVERY_SECONDS

    def _resume(self, saved: Weights) -> None:
        experience = self._experience
        with checkpoints.interpreting(saved):
            if (taken := saved.meta["taken"]) > experience.waiting:
                raise WorldModelsError(
                    f"{saved.origin} was trained on {taken:,} episodes, but {self.run.rollouts} "
                    f"has {experience.waiting:,}. Put the recording back, or start a new folder."
                )
            networks = checkpoints.tensors_of(saved.under("networks"))
            self._algorithm.networks.load_state_dict(networks)
            self._train_state.restore_optimiser(saved)
            self._batches = saved.meta["batches"]
            self._owed = saved.meta["owed"]
            self._validated = saved.meta["validated"]
            self._first_loss = saved.meta["first_loss"]
            self._sums.update(saved.meta["sums"])
        with bar("refill the buffer", taken, "episodes") as progress:
            for episode in experience.recorded(taken):
                self._buffer.add(self._algorithm.prepare(episode))
                progress.update()
        if saved.meta.get("layout") == self._layout:
            with checkpoints.interpreting(saved):
                self._buffer.restore_changes(saved.under("buffer"))
