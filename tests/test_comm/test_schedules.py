"""The order in which each schedule sends, computes and waits."""

import pytest

from moe_layer.comm.schedules import SCHEDULES


class Recorder:
    """The exchange and the work of a schedule. Notes what travels during each piece of work."""

    def __init__(self, waves):
        self.waves, self.arriving, self.returning, self.notes = waves, [0], [], []

    def start_dispatch(self, wave):
        self.arriving += [wave] * (wave < self.waves)

    def wait_dispatch(self, wave):
        self.arriving.remove(wave)

    def start_combine(self, wave, results):
        self.returning.append(wave)

    def wait_combine(self, leave=0):
        del self.returning[: max(0, len(self.returning) - leave)]

    def note(self, work):
        self.notes.append((work, [*self.arriving], [*self.returning]))

    def overlap_dispatch(self):
        self.note("before")

    def compute(self, wave, arrival):
        self.note(wave)

    def overlap_combine(self):
        self.note("after")


@pytest.mark.parametrize(
    ("strategy", "waves", "notes"),
    [
        ("alltoall", 1, [(0, [], []), ("after", [], [])]),
        ("mc2", 1, [("before", [0], []), (0, [], []), ("after", [], [0])]),
        (
            "fused",
            3,
            [("before", [0], []), (0, [1], []), (1, [2], [0]), (2, [], [1]), ("after", [], [2])],
        ),
    ],
)
def test_work_covers_one_wave_each_way_and_no_more(strategy, waves, notes):
    recorder = Recorder(waves)
    SCHEDULES[strategy](recorder, recorder)
    assert recorder.notes == notes
