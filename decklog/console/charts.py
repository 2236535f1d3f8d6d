"""The geometry of the charts. Places and sizes are percentages of a box that the page stretches."""

import itertools
import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from decklog.console.views.overview import Overview
from decklog.console.views.quotas import Tenant
from decklog.presenting.quantities import Unit, amount
from decklog.presenting.wording import duration
from decklog.store.query.quota import Quota, Sample
from decklog.store.query.summary import Activity

_LEAST_HEIGHT = 3  # So that one failure beside thousands still shows.
_MOST_TICKS = 4
_DAY = 86400
_TICK_SECONDS = (1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 10800, 21600, 43200, _DAY)


class Tick(NamedTuple):
    place: float
    text: str


class TimeAxis(NamedTuple):
    since: float
    until: float

    def place(self, at: float | None) -> float:
        """None is the end."""
        share = 1 if at is None else (at - self.since) / max(self.until - self.since, 0.001)
        return round(100 * min(max(share, 0), 1), 2)

    def ticks(self) -> list[Tick]:
        least = (self.until - self.since) / _MOST_TICKS
        step = next((step for step in _TICK_SECONDS if step >= least), math.ceil(least / _DAY) * _DAY)

        def text(at: int) -> str:
            form = "%b %d" if at % _DAY == 0 else "%H:%M" if step >= 60 else "%H:%M:%S"
            return datetime.fromtimestamp(at, UTC).strftime(form)

        times = range(math.ceil(self.since / step) * step, int(self.until) + 1, step)
        # A label at the very edge would be cut.
        return [Tick(self.place(at), text(at)) for at in times if 5 <= self.place(at) <= 93]


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    since: float
    until: float
    text: str
    period: Activity


class Bars(NamedTuple):
    name: str
    title: str
    peak: str
    bars: list[Bar]
    axis: TimeAxis


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.{1 if value >= 1 else 2}f}"


def activity(view: Overview, controller: str) -> list[Bars]:
    periods = [period for period in view.periods if period.name == controller]
    length, first = view.minutes * 60, view.since // 60 * 60
    count = (view.until - first) // length + 1
    axis = TimeAxis(first, first + count * length)

    def chart(
        name: str,
        title: str,
        value: Callable[[Activity], float],
        text: Callable[[float], str],
        top: float = 0,
    ) -> Bars:
        peak = max(map(value, periods), default=0)
        bars = [
            Bar(
                axis.place(period.start),
                round(80 / count, 2),
                round(max(100 * value(period) / max(peak, top), _LEAST_HEIGHT), 1),
                max(period.start, view.since),
                min(period.start + length - 0.001, view.until),
                text(value(period)),
                period,
            )
            for period in periods
            if value(period)
        ]
        return Bars(name, title, text(peak), bars, axis)

    return [
        chart("rate", "Reconciles a minute", lambda period: period.passes / view.minutes, figure),
        chart("failures", "Failures a minute", lambda period: period.failures / view.minutes, figure),
        chart("latency", "Mean duration", lambda period: period.mean, duration),
        # Little's law: the time that keys spent waiting, over the time that passed.
        chart("backlog", "Mean backlog", lambda p: round(p.passes * p.mean_wait / length, 2), figure, top=1),
    ]


class Level(NamedTuple):
    """One value of a quota, for as long as it held."""

    x: float
    width: float
    y: float
    sample: Sample


class Steps(NamedTuple):
    steps: list[Level]
    used: list[str]
    """The points of polylines. A new one starts after each time without a quota."""
    hard: list[str]
    levels: list[Tick]
    axis: TimeAxis


def steps(view: Tenant, quota: Quota) -> Steps:
    """The chart starts at the tenant's first value, if that came after the period began."""
    samples = [each for each in view.samples if (each.item, each.resource) == (quota.item, quota.resource)]
    axis = TimeAxis(max(view.since, min((each.since for each in view.samples), default=0)), view.until)
    unit = Unit.of(quota.limit)
    levels = _levels([amount(text) / unit.size for each in samples for text in (each.used, each.hard)])

    def y(text: str) -> float:
        return round(100 - 100 * amount(text) / unit.size / levels[-1], 1)

    def lines(value: Callable[[Sample], str]) -> list[str]:
        runs: list[list[str]] = []
        for before, each in itertools.pairwise([None, *samples]):
            assert each is not None
            if before is None or before.until != each.since:
                runs.append([])
            runs[-1] += [f"{axis.place(at)},{y(value(each))}" for at in (each.since, each.until)]
        return [" ".join(run) for run in runs]

    def step(sample: Sample) -> Level:
        x = axis.place(sample.since)
        return Level(x, round(axis.place(sample.until) - x, 2), y(sample.used), sample)

    return Steps(
        list(map(step, samples)),
        lines(lambda sample: sample.used),
        lines(lambda sample: sample.hard),
        [Tick(round(100 - 100 * level / levels[-1], 1), unit.text(level * unit.size, 6)) for level in levels],
        axis,
    )


def _levels(values: Sequence[float]) -> list[float]:
    """Round numbers from 0 to at least the largest value. Whole ones, where the values are."""
    peak = max((value for value in values if 0 < value < math.inf), default=1)
    power = 10.0 ** math.floor(math.log10(peak / _MOST_TICKS))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * _MOST_TICKS >= peak)
    if all(value % 1 == 0 for value in values):
        step = max(step, 1)
    return [step * number for number in range(math.ceil(round(peak / step, 6)) + 1)]
