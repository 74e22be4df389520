"""`wm eval --render`: real episodes in a window, at the game's own speed."""

from collections.abc import Iterator

from worldmodels.agents.jobs import Play, play_here
from worldmodels.envs.simulator import Simulator
from worldmodels.episode import Episode
from worldmodels.screen.window import Window


class _Closed(Exception):
    pass


def watch(window: Window, request: Play) -> Iterator[list[Episode]]:
    """The episodes that finish before the window is closed."""
    with Simulator(request.general, watched=True) as simulator:

        def show() -> None:
            lines = [f"{simulator.task.env_id}, seed {seed}", "Esc: stop"]
            window.show(simulator.picture(1024), lines, 1 / simulator.task.steps_per_second)
            window.keys()
            if window.closed:
                raise _Closed

        simulator.on_frame = show
        for seed in request.seeds:
            try:
                yield play_here([simulator], request.part(request.seeds.index(seed), 1))
            except _Closed:
                return
