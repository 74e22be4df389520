"""Results as text. Commands import this as they run, so that `wm --help` need not load numpy."""

import json
from collections.abc import Sequence
from typing import Any

from worldmodels.intervals import from_to, is_lossless, plus_minus, readable
from worldmodels.signals import number_label, seconds_text

FEW_EPISODES = 30
MOST_NUMBERS = 8  # of a vector with no names, in a printed table


def as_json_text(result: dict[str, Any]) -> str:
    """JSON has no NaN or Infinity, so those are null."""
    return json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None))


def score_text(result: dict[str, Any]) -> str:
    if "trust" in result:
        from worldmodels.reporting.estimate import in_words

        return "\n".join(in_words(result))
    score = f"{result['env_id']}: {plus_minus(result['mean'], result['std'])}"
    lines = [f"{score} over {result['episodes']} episodes"]
    if limit := result["max_episode_steps"]:
        lines[0] += f" of at most {limit} steps"
    elif result["at_step_limit"]:
        lines[0] += f", {result['at_step_limit']} of them cut at {result['step_limit']} steps"
    if result["env_kwargs"]:
        lines[0] += f", with {json.dumps(result['env_kwargs'], ensure_ascii=False)}"
    lines += _certainty(result)
    lines += [
        f"level {level}: {readable(mean)}" for level, mean in result.get("levels", {}).items()
    ]
    lines.append(", ".join(f"{name} {version}" for name, version in result["versions"].items()))
    return "\n".join(lines)


def prediction_text(result: dict[str, Any]) -> str:
    """At horizons that double, and of many signals only at the last. The CSV has them all."""
    rows = result["rows"]
    has_many = len({row["name"] for row in rows} - {None}) > MOST_NUMBERS
    last = {row["quantity"]: row["horizon"] for row in rows}

    def is_shown(row: dict[str, Any]) -> bool:
        if not row["name"] and (row["number"] or 0) >= MOST_NUMBERS:
            return False
        if row["horizon"] == last[row["quantity"]]:
            return True
        return row["horizon"].bit_count() == 1 and not (has_many and row["name"])

    table = _errors_table(list(filter(is_shown, rows)))
    return "\n".join([table, *result["verdict"], _files(result)])


def forecast_text(forecast: dict[str, Any]) -> str:
    """Of many signals, only their error together."""
    rows = forecast["signals"]
    table = _errors_table(rows if 0 < len(rows) <= MOST_NUMBERS else [forecast["overall"]])
    return "\n".join(["On held-out data:", table, *forecast["verdict"]])


def _errors_table(rows: Sequence[dict[str, Any]]) -> str:
    titles = {"model": "M", "linear": "linear model", "repeat_last": "repeat last"}
    titles |= {} if is_lossless(rows) else {"reconstruction": "V alone"}
    titles |= {"coverage": "in 90% band"}
    columns = [name for name in titles if any(row[name] is not None for row in rows)]

    def cells(row: dict[str, Any]) -> list[str]:
        label = number_label(row["quantity"], row["number"], row["name"])
        seconds = f" ({seconds_text(row['seconds'])})" if row["seconds"] else ""
        return [
            f"{label} ({row['unit']})" if row["unit"] else label,
            row["measure"],
            f"{row['horizon']}{seconds}",
            *((_share if name == "coverage" else _number)(row[name]) for name in columns),
        ]

    header = "", "measure", "horizon", *(titles[name] for name in columns)
    return _table(header, list(map(cells, rows)))


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def comparison_text(result: dict[str, Any]) -> str:
    rows = result["rows"]
    settings = [name for name in rows[0] if "." in name]
    lines = [
        ["seeds", *(str(row["seeds"]) for row in rows)],
        ["score", *(_score(row["score"], row["low"], row["high"]) for row in rows)],
        ["95% interval over seeds", *(_interval(row["low"], row["high"]) for row in rows)],
        *(_differences(rows) if len(rows) > 1 else ()),
        ["scored on", *(row["scored_on"] for row in rows)],
        *(
            [name.replace("_", " "), *(_number(row[name]) for row in rows)]
            for name in ("success_rate", "real_steps", "minutes")
            if any(row[name] is not None for row in rows)
        ),
        *([name, *(f"{row[name]:.40}" for row in rows)] for name in settings),
    ]
    return f"{_table(['', *(row['name'] for row in rows)], lines)}\n{_files(result)}"


def suite_text(result: dict[str, Any]) -> str:
    by_task = [[task, *map(_number, scores)] for task, *scores in map(dict.values, result["tasks"])]
    overall = []
    for row in result["summary"]:
        names = "iqm", "mean", "median"
        overall.append([row["method"], *(_number(row.get(name)) for name in names)])
        if row.get("iqm_low") is not None:
            bands = (_interval(row[f"{name}_low"], row[f"{name}_high"]) for name in names)
            overall.append(["  95% interval", *bands])
    lines = [
        _table(["return", *list(result["tasks"][0])[1:]], by_task),
        "",
        _table([result["unit"], "IQM", "mean", "median"], overall),
        "",
    ]
    if len(result["seeds"]) == 1:
        lines.append("One seed gives no interval. --seeds 0-4 adds four more.")
    if result["departures"]:
        lines.append(f"Unlike the published scores, ours have {'; '.join(result['departures'])}.")
    lines.append(
        f"Training took {result['training_core_hours']:.3g} core-hours, and evaluation "
        f"{result['evaluation_core_hours']:.3g}. The tables and curves are in {result['run_dir']}"
    )
    return "\n".join(lines)


def _differences(rows: Sequence[dict[str, Any]]) -> list[list[str]]:
    found = [(row["difference"], row["difference_low"], row["difference_high"]) for row in rows]
    return [
        ["difference from the first", *(_score(*each) for each in found)],
        ["95% interval of that", *(_interval(low, high) for _, low, high in found)],
    ]


def _score(value: float | None, low: float | None, high: float | None) -> str:
    if value is None:
        return "-"
    return readable(value, 0.0 if low is None or high is None else high - low)


def _files(result: dict[str, Any]) -> str:
    return f"The table is {result['csv']}, and the picture {result['picture']}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])
        for first, *others in (header, *rows)
    )


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _interval(low: float | None, high: float | None) -> str:
    return "-" if low is None or high is None else from_to(low, high)


def _certainty(result: dict[str, Any]) -> list[str]:
    if result["interval"] is None:
        lines = ["One episode gives no interval. `wm eval` plays 100."]
    else:
        low, high = result["interval"]
        lines = [f"95% interval of the mean: {from_to(low, high)}"]
        if result["episodes"] < FEW_EPISODES and high - low > abs(result["mean"]) / 2:
            lines[0] += ". That is unsure: `wm eval` plays 100 episodes."
    if "success_rate" in result:
        low, high = result["success_interval"]
        lines.append(f"success rate: {result['success_rate']:.0%} ({low:.0%} to {high:.0%})")
    return lines
