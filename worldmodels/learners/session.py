"""The loop of every learner on the replay buffer: play, store, train, validate, save."""

import time
from collections import defaultdict

from worldmodels import seeding
from worldmodels.config.roles import Affects
from worldmodels.config.schema import Config
from worldmodels.envs.games import is_self_play
from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.learners.experience import Experience
from worldmodels.learners.learner import Learner
from worldmodels.models import checkpoints, descent
from worldmodels.progress import bar, log
from worldmodels.replay.training_buffer import TrainingBuffer
from worldmodels.runs.folder import STATE_FILE, RunFolder
from worldmodels.runs.validation import figures_of, keep_if_best, verdict
from worldmodels.store import weights
from worldmodels.weights import Weights, prefixed

SAVE_EVERY_SECONDS = 15
WAIT_SECONDS = 0.2  # for a pipe, when nobody else plays
MAX_GRADIENT = 10.0
DIVERGED = 200  # times the first loss


class Session:
    def __init__(self, run: RunFolder, learner: Learner) -> None:
        self._run = run
        self._learner = learner
        saved = run.learning_state
        with descent.seeded(seeding.derive(run.seed, "network")):
            learner.build(saved)
        if saved is not None and (sizes := saved.meta.get("model", {})) != learner.sizes:
            new = learner.sizes
            key = next(key for key in new | sizes if sizes.get(key) != new.get(key))
            raise WorldModelsError(
                f"The network in {saved.origin} has {key} = {sizes.get(key, 0)}, not "
                f"{new.get(key, 0)}.\nKeep the old setting, or start a new run folder with -d."
            )
        checkpoints.place(learner.networks, run.compute.device)
        decay = run.config.learning.weight_decay
        self._optimiser = descent.adam(learner.online, eps=1e-5, weight_decay=decay)
        replay = run.config.replay
        keys = Config.keys_for(Affects.BUFFER)
        layout = {key: value for key, value in replay if f"replay.{key}" in keys}
        self._buffer = TrainingBuffer(
            levels=run.config.general.levels,
            alpha=replay.alpha if replay.sampling == "priority" else 0,
            views=learner.task.views,
            past_actions=learner.unrolls,
            **layout,
        )
        self._layout = seeding.fingerprint(layout)
        self._batches = 0
        self._owed = 0.0
        self._validated = -1
        self._first_loss = 0.0
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])  # since the last row
        self._games: list[dict[str, object]] = []

    def run(self, experience: Experience) -> None:
        settings = self._run.config.learning
        saved_at = time.monotonic()
        if (saved := self._run.learning_state) is not None:
            self._resume(saved, experience)
        else:
            self._save(experience)  # so that other processes have an agent to play with
        unit = "games" if settings.frames is None else "frames"
        self._gather(experience)
        done = getattr(experience, unit)
        with bar(self._run.config.run.learner, getattr(settings, unit), unit, done) as progress:
            while self._goes_on(experience):
                self._learn_from(self._next_episodes(experience), experience)
                progress.update(getattr(experience, unit) - progress.n)
                period = settings.validate_every
                due = self._batches // period > max(self._validated, 0) // period
                if due:
                    self._validate(experience)
                if due or time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                    self._save(experience)
                    saved_at = time.monotonic()
        if not self._batches and experience.taken:
            log.warning("Nothing was trained. Lower replay.min_steps, or raise the limits.")
        if self._validated != self._batches:
            self._validate(experience)
        self._save(experience)

    def _goes_on(self, experience: Experience) -> bool:
        reached = self._run.config.learning.limit_reached(experience.games, experience.frames)
        return bool(experience.waiting) or not reached

    def _gather(self, experience: Experience) -> None:
        wanted = self._run.config.replay.min_games
        with bar("wait for games", wanted, "games", min(experience.taken, wanted)) as progress:
            while experience.taken < wanted and self._goes_on(experience):
                self._learn_from(self._next_episodes(experience), experience)
                progress.update(min(experience.taken, wanted) - progress.n)

    def _next_episodes(self, experience: Experience) -> list[Episode]:
        count = self._run.config.learning.episodes
        if experience.waiting:
            return experience.next_recorded(count or 8)
        played = experience.play(self._learner.agent(self._batches), count) if count else []
        return played + experience.ingest(0 if count else WAIT_SECONDS)

    def _learn_from(self, episodes: list[Episode], experience: Experience) -> None:
        config = self._run.config
        first = experience.taken - len(episodes)
        for number, episode in enumerate(episodes, first + 1):
            self._buffer.add(self._learner.prepare(episode))
            labels = {name: episode.label(name) for name in ("level", "agent", "version")}
            figures = {"game": number, "steps": len(episode), "return": episode.score}
            self._games.append({**figures, **labels})
            self._note("play_return", episode.score)
        enough = min(config.replay.min_steps, config.replay.capacity // 4)
        steps = sum(map(len, episodes))
        settings = config.learning
        self._owed += steps * settings.replay_ratio / settings.batch_size
        if len(self._buffer) >= max(enough, 1) and experience.taken >= config.replay.min_games:
            self._learner.after_play(self._buffer, len(episodes), self._batches)
            self._train()

    def _train(self) -> None:
        rng = seeding.generator(self._run.seed, "batches", self._batches)
        while self._owed >= 1:
            figures = self._learner.loss(self._buffer, rng)
            for name, figure in figures.items():
                self._note(name, figure.item())
            loss = figures["loss"].item()
            self._first_loss = self._first_loss if self._batches else loss
            if not loss < DIVERGED * (self._first_loss + 1):
                raise WorldModelsError(
                    f"Training diverged in batch {self._batches + 1}. The last saved state is "
                    "untouched.\nLower learning.learning_rate, and check the observations for NaN."
                )
            descent.descend(self._optimiser, figures["loss"], self._rate(), MAX_GRADIENT)
            self._batches += 1
            self._owed -= 1
            self._learner.after_batch(self._batches)

    def _rate(self) -> float:
        """The learning rate times max(d^k, floor), after k thousand batches."""
        settings = self._run.config.learning
        decay = settings.rate_decay ** (self._batches / 1000)
        return settings.learning_rate * max(decay, settings.rate_floor)

    def _note(self, name: str, value: float) -> None:
        self._sums[name][0] += value
        self._sums[name][1] += 1

    def _validate(self, experience: Experience) -> None:
        run = self._run
        agent = self._learner.agent(self._batches)
        # Winning against itself would only show that it is weak in the other seat.
        count = run.config.learning.validation_episodes
        alone = is_self_play(run.eval_env.game_name, run.eval_env.env_kwargs)
        episodes, record = keep_if_best(run, agent, 0 if alone else count)
        row: dict[str, object] = {"batches": self._batches, "games": experience.games}
        row |= {"frames": experience.frames, "learning_rate": self._rate()}
        row |= {name: total / count for name, (total, count) in sorted(self._sums.items())}
        row |= {"times_sampled": self._buffer.statistics()["sampled_before_eviction"], "best": 1}
        line = f"{experience.frames:,} frames, {experience.games:,} games"
        if episodes:
            figures = figures_of(run, episodes)
            row |= figures | {"best": int(figures["return_mean"] >= record)}
            line = f"{line}: {verdict(figures, record)}"
        log.info(line)
        run.logs.add("learning", [row], key=["batches"])
        self._validated = self._batches
        self._sums.clear()

    def _save(self, experience: Experience) -> None:
        """The episodes go first: a state must never count one that is not on disk."""
        experience.save()
        self._run.logs.add("games", self._games, key=["game"])
        self._games.clear()
        agent = self._learner.agent(self._batches)
        weights.save(self._run.latest, agent)
        arrays = prefixed("networks", checkpoints.arrays_of(self._learner.networks))
        arrays |= self._learner.extra_arrays
        arrays |= checkpoints.adam_arrays(self._optimiser, self._learner.online)
        arrays |= prefixed("buffer", self._buffer.changes())
        meta = agent.meta | {"layout": self._layout, "sums": self._sums, "owed": self._owed}
        meta |= {name: getattr(experience, name) for name in ("taken", "games", "frames")}
        meta |= {"batches": self._batches, "validated": self._validated}
        meta["first_loss"] = self._first_loss
        weights.save(self._run.path / STATE_FILE, Weights("learning", arrays, meta))

    def _resume(self, saved: Weights, experience: Experience) -> None:
        with checkpoints.interpreting(saved):
            if (taken := saved.meta["taken"]) > experience.waiting:
                raise WorldModelsError(
                    f"{saved.origin} was trained on {taken:,} episodes, but {self._run.rollouts} "
                    f"has {experience.waiting:,}. Put the recording back, or start a new folder."
                )
            self._learner.networks.load_state_dict(checkpoints.tensors_of(saved.under("networks")))
            checkpoints.restore_adam(self._optimiser, self._learner.online, saved)
            self._batches = saved.meta["batches"]
            self._owed = saved.meta["owed"]
            self._validated = saved.meta["validated"]
            self._first_loss = saved.meta["first_loss"]
            self._sums.update(saved.meta["sums"])
        with bar("refill the buffer", taken, "episodes") as progress:
            for episode in experience.recorded(taken):
                self._buffer.add(self._learner.prepare(episode))
                progress.update()
        if saved.meta.get("layout") == self._layout:
            with checkpoints.interpreting(saved):
                self._buffer.restore_changes(saved.under("buffer"))
