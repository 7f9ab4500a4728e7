from neuron_loader import events
from neuron_loader.units import GiB, MiB


def test_time_left_is_shown_only_once_the_rate_has_settled(monkeypatch):
    meter = events.Meter()

    def at(seconds, done):
        monkeypatch.setattr(events.time, "monotonic", lambda: seconds)
        return meter.describe(events.Event("progress", "Converting", done, 10 * GiB))

    assert "left" not in at(100, 0) + at(101, MiB)
    assert at(110, GiB).endswith(f"/s, {events.format_duration(90)} left")
    assert at(200, 10 * GiB).endswith("/s")
