from neuron_loader import events
from neuron_loader.cli.output import Display
from neuron_loader.units import GiB, MiB


def test_time_left_is_shown_only_once_the_rate_has_settled(monkeypatch):
    meter = events.Meter()

    def at(seconds, done):
        monkeypatch.setattr(events.time, "monotonic", lambda: seconds)
        return meter.describe(events.Event("progress", "Converting", done, 10 * GiB))

    assert "left" not in at(100, 0) + at(101, MiB)
    assert at(110, GiB).endswith(f"/s, {events.format_duration(90)} left")
    assert at(200, 10 * GiB).endswith("/s")


def test_stages_that_overlap_keep_their_own_rates_and_lines(monkeypatch):
    meter, lines = events.Meter(), []
    for second in range(100, 111):
        monkeypatch.setattr(events.time, "monotonic", lambda second=second: second)
        for stage, rate in (("Converting", MiB), ("Fetching", 2 * MiB)):
            if meter.due(event := events.Event("progress", stage, second * rate, GiB)):
                lines.append(meter.describe(event))
    assert len(lines) == 4 and "1 MiB/s" in lines[2] and "2 MiB/s" in lines[3]


def test_a_terminal_shows_a_bar_for_each_stage_until_it_ends(monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    display, shown = Display(), []
    for stage, done in (("Converting", 1), ("Compiling", 0), ("Converting", 2), ("Compiling", 2)):
        display(events.Event("progress", stage, done, 2))
        shown.append([task.description for task in display._bar.tasks] if display._bar else [])
    assert shown == [["Converting"], ["Converting", "Compiling"], ["Compiling"], []]
