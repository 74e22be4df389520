"""A suite of small tasks, with made-up published scores."""

from typing import ClassVar

from tests.general.tasks import BRIEF, Harvest, Ledge  # noqa: F401
from worldmodels.suites.protocol import Suite

SETTINGS = {key: value for key, value in BRIEF.items() if not key.startswith("run.")}
# Rounds of Harvest end at 60, 160, 260 and 300 steps, and it is scored at every 60.
SMALL = {"steps": 300, "episodes": 4, "overrides": SETTINGS | {"recording.steps": [60, 100]}}


class ToySuite(Suite):
    _table: ClassVar = {
        "Harvest": {"random": "1", "best": "3", "Old": "2", "Partial": "1"},
        "Ledge": {"random": "-5", "best": "5", "Old": "5", "Partial": ""},
        "Breaking": {"random": "0", "best": "1", "Old": "", "Partial": ""},
    }


TOY = ToySuite("toy", "tests.suites.toy_suite:{}", 1, 1.0, anchors=("random", "best"))


class Breaking(Ledge):
    def step(self, action):
        if self.t == 3:
            raise RuntimeError("a gear is stuck")
        return super().step(action)
