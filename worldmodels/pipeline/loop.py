"""The round loop of every method: play, store, update, validate, keep the best, resume."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from worldmodels import intervals
from worldmodels.agents.budget import Validated
from worldmodels.agents.jobs import task_of
from worldmodels.agents.validation import (
    Candidate,
    Validator,
    Verdict,
    horizon_return,
    is_exploited,
)
from worldmodels.intervals import readable
from worldmodels.progress import log, naming
from worldmodels.reporting.advice import against_exploiting
from worldmodels.runs.folder import RunFolder
from worldmodels.store import weights

OnCandidate = Callable[[Candidate], None]


@runtime_checkable
class RoundCallback(Protocol):
    def on_round_end(self, run_dir: Path, figures: dict[str, Any]) -> object: ...


class Learner(Protocol):
    """A method. Each step skips what is done already, so the same call resumes."""

    run: RunFolder

    def opened(self) -> AbstractContextManager[object]:
        """Holds its recording and its progress bar while the rounds go on."""

    @property
    def finished(self) -> bool: ...

    def play(self) -> None:
        """Begin a round: play its episodes, and store them."""

    def update_model(self) -> None: ...

    def update_policy(self) -> Candidate | None:
        """The agent to validate, if the round has one."""

    def save(self) -> None:
        """End the round. A kill after this repeats none of it."""


def train(learners: Sequence[Learner], on_candidate: OnCandidate | None = None) -> None:
    """Several take each round in step, so that they can share its work. `on_candidate` sees each
    round's agent, while the run's best is still an earlier one."""

    def named(learner: Learner) -> AbstractContextManager[None]:
        return naming(f"Seed {learner.run.seed}") if len(learners) > 1 else nullcontext()

    with ExitStack() as stack:
        for learner in learners:
            if learner.run.config.run.eval_kwargs:
                task_of(learner.run.eval_env)  # a mistake there should not wait for a validation
            stack.enter_context(learner.opened())
        while waiting := [learner for learner in learners if not learner.finished]:
            for learner in waiting:
                with named(learner):
                    learner.play()
                    learner.update_model()
            for learner in waiting:
                with named(learner):
                    _end_round(learner, on_candidate)


def _end_round(learner: Learner, on_candidate: OnCandidate | None) -> None:
    run = learner.run
    figures = None
    if (candidate := learner.update_policy()) is not None:
        if on_candidate is not None:
            on_candidate(candidate)
        figures = validate(run, candidate)
    learner.save()
    for callback in run.callbacks:
        if figures is not None and isinstance(callback, RoundCallback):
            callback.on_round_end(run.path, dict(figures))


def validate(run: RunFolder, candidate: Candidate) -> dict[str, object]:
    """Score a round's agent, keep the best of all, and log the round. Returns the log's row."""
    config = run.config
    budget = candidate.budget
    env = run.eval_env if budget.episodes else config.general
    noise = config.es_training.validation_noise if config.method.is_world_model else 0.0
    holder = weights.load_if_present(run.best, "agent")
    verdict = Validator(run.compute.workers, env, noise, run.score).judge(
        holder, candidate.agent, budget
    )
    if not budget.episodes and holder is not None and "validation" in holder.meta:
        weights.save(run.validated_best, holder)
        log.warning(
            f"An unvalidated agent replaces the best one, which is kept as {run.validated_best}."
        )
    if verdict.best is not None and verdict.best is not holder:
        weights.save(run.best, verdict.best)
    if budget.is_last and budget.most > 0 and not verdict.scores.returns:
        kept = "it unjudged" if verdict.is_new else "an earlier one"
        log.warning(
            f"The last agent outlived the {budget.most:,} decisions left for validation, so "
            f"the run keeps {kept}. `wm eval --latest` scores it."
        )

    row = candidate.row | verdict.figures()
    if config.method.is_world_model:
        row |= _against_dream(run, candidate.dream_score, verdict)
    if budget.is_limited:
        row |= _charge(run, verdict, may_stop=budget.goal is not None)
    log.info(f"{candidate.name}: {_in_words(row, verdict, noise, config.es_training.horizon)}")
    run.logs.add_validation(row)
    return row


def _charge(run: RunFolder, verdict: Verdict, *, may_stop: bool) -> dict[str, object]:
    """Enter the validation in the run's state, which the round's end saves."""
    scores = verdict.scores
    validated = Validated(
        round=run.round,
        steps=verdict.decisions * run.config.general.action_repeat,
        mean=scores.mean if scores.returns else None,
        lower_bound=scores.lower_bound if may_stop else None,
    )
    earlier = [each for each in run.state.validations if each.round < run.round]
    run.state.validations = [*earlier, validated] if validated.steps else earlier
    steps = sum(each.steps for each in run.state.validations)
    return {"validation_steps": steps, "lower_bound": validated.lower_bound}


def _against_dream(run: RunFolder, dream: float | None, verdict: Verdict) -> dict[str, object]:
    """Hold what M expected against what happened."""
    episodes = verdict.episodes
    if not episodes:
        return {"dream_score": dream}
    horizon = run.config.es_training.horizon
    if clip := run.config.rnn_training.reward_clip:  # as the dream's rewards are
        episodes = [replace(episode, rewards=episode.rewards.clip(*clip)) for episode in episodes]
    real = horizon_return(episodes, horizon)
    exploited = dream is not None and is_exploited(dream, real, episodes, horizon)
    if exploited and dream is not None:
        log.warning(
            f"The controller is exploiting the dream: it expects {readable(dream)} and gets "
            f"{readable(real)}. More rounds usually cure that; if not, "
            f"{against_exploiting(has_critic=run.config.has_critic_stage)}."
        )
    return {"dream_score": dream, "real_score": real, "exploited": int(exploited)}


def _in_words(row: dict, verdict: Verdict, noise: float, horizon: int) -> str:
    dream = row.get("dream_score")
    if not verdict.scores.returns:
        dreamt = "" if dream is None else f"dream {readable(dream)}, "
        return f"{dreamt}not validated in the real environment"
    if verdict.is_new:
        rank = "the best so far"
    elif verdict.best_scores.returns:
        rank = f"the best stays at {readable(verdict.best_scores.mean)}"
    else:
        rank = "the best stays"
    text = f"{intervals.in_words(row)} ({rank})"
    if noise:
        text += f" with action noise {noise:g}"
    if dream is not None and "real_score" in row:
        real = readable(row["real_score"])
        text += f"; in {horizon} steps, dream {readable(dream)} and real {real}"
    return text
