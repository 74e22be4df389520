"""Writes one page on how a run went. It shows whatever the run has so far."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from worldmodels.intervals import readable
from worldmodels.plots.canvas import png_of
from worldmodels.plots.learning_curve import learning_curve, published_scores
from worldmodels.reporting import charts, sections
from worldmodels.reporting.advice import NO_REWARDS, findings
from worldmodels.reporting.assessment import HORIZON, Assessment, assess
from worldmodels.reporting.estimate import in_words
from worldmodels.reporting.examination import Examination, examine
from worldmodels.reporting.page import Page
from worldmodels.reporting.verdict import reach, remarks
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.progress import stored_estimate
from worldmodels.runs.trained import TrainedRun
from worldmodels.signals import number_label, seconds_text, with_role
from worldmodels.store.metrics import best_row, column
from worldmodels.task import Task
from worldmodels.training.lines import fit_baseline


def assess_held_out(model: TrainedRun) -> Assessment:
    return assess(model, HORIZON, fit_baseline)


def write_report(
    run: RunFolder, output: Path | None = None, forecasts: Assessment | None = None
) -> Path:
    """`forecasts` are those of `assess_held_out`, if they have been made already."""
    output, config = sections.destination(run, output), run.config
    vae, memory, controller, rounds = (
        run.logs.rows(name) for name in ("vae", "memory", "controller", "rounds")
    )
    found = examine(run, vae, memory, rounds, lambda model: forecasts or assess_held_out(model))
    evidence = found.evidence
    page = sections.begin(run)
    if evidence.has_simulator:
        page.text(_summary(run, rounds))
    if evidence.forecasts is not None:
        page.text(" ".join(remark.text for remark in remarks(evidence.forecasts)))
    if not (evidence.has_simulator or evidence.has_signal):
        page.text(" ".join(NO_REWARDS))
    if not evidence.has_simulator:
        _show_estimate(page, run, has_controller=evidence.has_signal)
    page.heading("What looks weak")
    weaknesses = findings(found.evidence)
    for finding in weaknesses:
        page.notice(f"{finding.stage}.", f"{finding.problem} {finding.remedy}")
    if len({finding.stage for finding in weaknesses}) > 1:
        page.text("Start with the first: each stage is only as good as the one before it.")
    elif not weaknesses:
        page.text("No stage looks weak." if rounds or evidence.forecasts else "Nothing so far.")

    def section(title: str, caption: str) -> None:
        page.heading(title)
        page.text(caption if title in found.pictures else f"Not shown: {found.missing}")
        if title in found.pictures:
            page.image(found.pictures[title], title)

    if found.only_numbers or evidence.forecasts is not None:
        section("Forecasts", "On steps that M was not trained on, under the logged inputs.")
    if evidence.forecasts is not None:
        _show_errors(page, evidence.forecasts)
    if found.task is not None and found.task.signals:
        _show_signals(page, found.task)
    page.heading("Learning curves")
    if rounds:
        page.image(png_of(learning_curve(rounds, config)), "Real and dream scores by round")
        if published_scores(config.general.game_name):
            page.text("Published scores are from older versions of the environment.")
        names = "round", "env_steps", "return_mean", "return_std", "dream_score", "real_score"
        header = "round", "real steps", "return", "deviation", "dream score", "real score"
        titles = dict(zip(names, header, strict=True))
        titles |= {"finish": "real finish"} if any(row.get("finish") for row in rounds) else {}
        shown = rounds
        if config.has_critic_stage:
            titles = {name: titles[name] for name in names[:4]}
            titles |= {"episodes": "episodes", "validation_steps": "validation steps so far"}
            shown = [row for row in rounds if row.get("return_mean")]
        sections.number_table(page, shown, titles)
    searching = [row for row in controller if not row.get("finish")]
    finishing = [row for row in controller if row.get("finish")]
    critic = run.logs.rows("actor_critic")
    critic = critic if any(row.get("mean_value") for row in critic) else []
    # Those rows would be of the few steps before train-ac takes V over.
    vae = [] if config.learns_features else vae
    curves = charts.training_curves(vae, memory, searching, finishing, critic)
    page.image(png_of(curves), "Training curves")
    if found.compressed:
        _show_v(page, found, section)
    if not found.only_numbers:
        section("Imagined rollouts", "M dreams on from a real moment, under the recorded actions.")
    if evidence.has_simulator or not found.only_numbers:
        section(
            "Prediction error by horizon",
            "M should stay under all three baselines. Where it meets them, the dream is a guess.",
        )
    return sections.write(page, run, output)


def _show_estimate(page: Page, run: RunFolder, *, has_controller: bool) -> None:
    if (figures := stored_estimate(run)) is not None:
        page.heading("The check")
        for line in in_words(figures):
            page.text(line)
    elif has_controller:
        page.text("The controller has not been checked: run `wm eval`, and then `wm report`.")


def _show_v(page: Page, found: Examination, section: Callable[[str, str], None]) -> None:
    missed = f"{found.evidence.unexplained or 0:.0%}"
    caption = f"They miss {missed} of what varies between states."
    if found.evidence.learns_features:
        caption += " z is learned for M and the critic, so it keeps only what they need."
    section("Reconstructions", caption)
    page.heading("What each latent dimension controls")
    page.text(
        "One state, with one dimension moved from 3 deviations under its mean to 3 over. "
        "The dimension that varies most is first."
        if found.dimensions
        else f"Not shown: {found.missing}"
    )
    page.gallery(found.dimensions)


def _show_errors(page: Page, forecasts: Assessment) -> None:
    if (headline := forecasts.headline) is None:
        return

    def cells(row: Mapping[str, Any]) -> list[str]:
        errors = (row[name] for name in ("model", "linear", "repeat_last"))
        return [
            number_label(row["quantity"], row["number"], row["name"]),
            row["unit"] or "",
            *("" if error is None else readable(error) for error in errors),
            "" if row["coverage"] is None else f"{row['coverage']:.0%}",
        ]

    page.text(f"The root mean squared error {reach(headline)}:")
    header = "signal", "unit", "M", "linear model", "repeating the last", "truth in the 90% band"
    page.table(header, map(cells, forecasts.by_signal or [headline]))


def _show_signals(page: Page, task: Task) -> None:
    page.heading("Signals")
    if task.step_seconds is not None:
        page.text(f"One step is {seconds_text(task.step_seconds)}.")
    page.table(("name", "unit", "role"), [(x.name, x.unit, x.role) for x in task.signals])
    if with_role(task.signals, "disturbance"):
        page.text("M is given the logged disturbances, which are not scored.")


def _summary(run: RunFolder, rounds: Sequence[Mapping[str, str]]) -> str:
    text = "No agent has been tried in the real environment."
    if (best := best_row(rounds)) is not None:
        number, score = rounds[best].get("round"), column(rounds, "return_mean")[best]
        origin = (
            "a finish in the real environment" if rounds[best].get("finish") else f"round {number}"
        )
        text = f"The best agent is from {origin}, with {readable(score)} in validation."
        if noise := run.config.es_training.validation_noise:
            text += f" Validation adds action noise of {noise:g}, which lowers its scores."
    return text + sections.evaluation(run)
