"""`wm dream --play`: a person at the controls, inside the dream."""

from worldmodels import seeding
from worldmodels.dreams.episodes import DreamEpisodes
from worldmodels.errors import WorldModelsError
from worldmodels.plots.states import as_pictures
from worldmodels.runs.trained import TrainedRun
from worldmodels.screen.keymap import Keymap
from worldmodels.screen.window import Window

TEMPERATURE_STEP = 0.1
PAUSE_AT_END = 1.0  # seconds
WAITING_FRAME = 0.03  # seconds
_WARMER = {"+": 1, "=": 1, "[+]": 1, "-": -1, "[-]": -1}
_OWN_KEYS = {*_WARMER, "r", "tab", "escape"}
_HELP = "Tab: you or the agent     R: restart     - and +: temperature     Esc: quit"


def play_dream(model: TrainedRun, temperature: float | None, seed: int) -> None:
    episodes = model.dream_episodes(temperature)
    with Window("Without --play, `wm dream` writes an animation.") as window:
        _play(window, model, episodes, seed)


def _play(window: Window, model: TrainedRun, episodes: DreamEpisodes, seed: int) -> None:
    config = model.run.config
    keymap = Keymap(model.memory.codec.space, config.play.keys, config.general.game_name)
    window.check_names(keymap.names)
    if taken := _OWN_KEYS.intersection(keymap.names):
        raise WorldModelsError(f"play.keys cannot use {min(taken)!r}: the window does.")
    seconds = model.seconds_per_step
    rng = seeding.generator(seed, "play")
    help_lines = [f"Play with: {', '.join(keymap.names)}", _HELP]
    by_agent = False
    number = 0

    def show(note: str, after: float) -> None:
        status = f"dream {number}, step {steps}, return {total:.1f}"
        status += f", temperature {episodes.sampling.temperature:.2f}: {note}"
        (picture,) = as_pictures(model.decode(episodes.now.z), model.vae)
        window.show(picture, [status, *help_lines], after)

    while not window.closed:
        episodes.reset(1, rng)
        number += 1
        steps = 0
        total = 0.0
        ended = False
        driving = model.driver() if by_agent else None
        show("starting", 0)
        while not ended:
            pressed, held = window.keys()
            if pressed.count("tab") % 2:
                by_agent = not by_agent
                driving = model.driver() if by_agent else None
            if window.closed or "r" in pressed:
                break
            warmer = TEMPERATURE_STEP * sum(_WARMER.get(name, 0) for name in pressed)
            episodes.sampling = model.sampling(max(episodes.sampling.temperature + warmer, 0.0))
            action = driving(episodes) if driving else keymap.action(held)
            who = "the agent plays" if driving else "no agent yet" if by_agent else "you play"
            if action is None:
                show(who, WAITING_FRAME)
                continue
            (reward,), (ended,) = episodes.step(action[None])
            steps += 1
            total += reward
            if keymap.action(set()) is None and not driving:
                show(who, 0)  # a game of turns answers at once
            show("the end" if ended else who, seconds)
        if ended:
            show("the end", PAUSE_AT_END)
