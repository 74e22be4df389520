"""The stages in order, round after round."""

from worldmodels.agents.jobs import task_of
from worldmodels.envs import adapters
from worldmodels.errors import WorldModelsError
from worldmodels.pipeline import overlap, stages
from worldmodels.progress import bar, hushed, log
from worldmodels.runs.folder import NO_CONTROLLER, RunFolder, require
from worldmodels.runs.validation import check_eval_env
from worldmodels.stages.finish import finish
from worldmodels.store.recording import Recording
from worldmodels.store.writer import settle


def run_rounds(run: RunFolder) -> None:
    """Each stage skips what it has done already, so the same call resumes."""
    config = run.config
    if config.finish.epochs and not config.general.game_name:
        raise WorldModelsError("A finish needs a simulator: set finish.epochs = 0.")
    check_eval_env(run)
    _check_actions(run)
    if not config.general.game_name:
        settle(run.rollouts)
        if not (run.controller.exists() or run.has_signal()):
            _train_model_only(run)
            return
    if overlap.suits(config):
        overlap.run_rounds(run)
    while not run.finished:
        log.info(f"--- Round {run.round + run.evolved} of {config.rounds}")
        stages.begin_round(run)
        middle = [stages.train_ac] if config.has_critic_stage else []
        for stage in (stages.train_mem, *middle, stages.train_es):
            with run.timing(stage.__name__):
                stage(run)
    if config.finish.epochs:
        with run.timing("finish"):
            finish(run)


def _train_model_only(run: RunFolder) -> None:
    log.warning(f"V and M are trained, but no controller. {NO_CONTROLLER}")
    done = run.round - 1 + run.evolved
    with bar("learn", run.config.rounds, "rounds", done) as progress, hushed():
        while not run.finished:
            stages.begin_round(run)
            with run.timing("train_mem"):
                stages.train_mem(run)
            run.evolved = True
            run.save()
            progress.update()


def _check_actions(run: RunFolder) -> None:
    """Settings that do not suit the action space should not wait until V and M are trained."""
    settings = run.config.es_training
    by_plans = settings.plans and settings.world == "dream"
    if run.finished or not (by_plans or settings.action_map != "direct"):
        return
    if run.config.general.game_name:
        space = task_of(run.env).action_space
    else:
        settle(require(run.rollouts, "import"))
        with Recording(run.rollouts) as recording:
            space = recording.action_space()
    adapters.action_map(settings.action_map, space)
    if by_plans and (space.continuous or space.dim != 1):
        raise WorldModelsError(
            f"es_training.plans needs one discrete action, not {space}. Set it to 0."
        )
