"""The command behind `make bench`."""

import click

from bench.harness.comparison import compare
from bench.harness.programs import OUT
from bench.workloads import (
    busy,
    capsule,
    controllers,
    growth,
    latency,
    operator,
    restart,
    scaling,
    shards,
    webhooks,
    widgets,
)
from decklog.errors import DecklogError

WORKLOADS = [
    *operator.WORKLOADS,
    widgets.WORKLOAD,
    *busy.WORKLOADS,
    latency.WORKLOAD,
    webhooks.WORKLOAD,
    capsule.WORKLOAD,
    restart.WORKLOAD,
    *scaling.WORKLOADS,
    shards.WORKLOAD,
    growth.WORKLOAD,
    *controllers.WORKLOADS,
]


def _names(_context: click.Context, _option: click.Parameter, text: str) -> set[str]:
    return set(text.replace(",", " ").split())


@click.command(context_settings={"show_default": True})
@click.option("--only", default="", callback=_names, help="Workloads to run, separated by commas.")
@click.option("--who", default="", callback=_names, help="Contenders to run, separated by commas.")
@click.option("--scale", default=1.0, type=click.FloatRange(0, min_open=True), help="Multiplies every size.")
@click.option("--repeats", default=3, type=click.IntRange(1), help="Runs for each contender.")
@click.option("--timeout", default=1800.0, help="Seconds that one run may take.")
def main(only: set[str], who: set[str], scale: float, repeats: int, timeout: float) -> None:
    """Compare decklog with its peers, and write the figures to bench/out."""
    _require_known("--only", only, {workload.name for workload in WORKLOADS})
    chosen = [workload for workload in WORKLOADS if not only or workload.name in only]
    _require_known("--who", who, {name for workload in chosen for name in workload.contenders})
    OUT.mkdir(exist_ok=True)
    try:
        for workload in chosen:
            contenders = [name for name in workload.contenders if not who or name in who]
            compare(workload, contenders, scale=scale, repeats=repeats, timeout_seconds=timeout)
    except DecklogError as error:
        raise click.ClickException(str(error)) from error


def _require_known(option: str, given: set[str], known: set[str]) -> None:
    if unknown := given - known:
        message = f"no {', '.join(sorted(unknown))}; choose from {', '.join(sorted(known))}"
        raise click.BadParameter(message, param_hint=option)


if __name__ == "__main__":
    main()
