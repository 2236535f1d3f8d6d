"""Draws the performance page's chart from bench/out: `python -m bench.chart > docs/images/speed.svg`."""

import json

from bench.harness.programs import OUT

_PANELS = (
    ("operator", "created_per_second", "Objects given five children each, a second (more is better)"),
    ("operator", "second_updates_per_second", "Objects updated a second (more is better)"),
    ("operator", "edit_p50_ms", "Median milliseconds from an edit to its status"),
    ("operator-far", "single_edit_p50_ms", "The same for one edit at a time, with the API server 10 ms away"),
    ("capsule", "bring_up_seconds", "Seconds to bring up 20 Tenants of 25 namespaces"),
    ("capsule", "storm_seconds", "Seconds until every allowance is right after a quota storm"),
)
_CONTENDERS = ("decklog", "kopf", "controller-runtime", "upstream")
_LEFT, _BAR, _ROW = 150, 400, 22


def main() -> None:
    shapes, y = [], 0
    for workload, figure, title in _PANELS:
        runs = json.loads((OUT / f"{workload}.json").read_text())
        values = {name: run[figure] for name, run in runs.items() if name in _CONTENDERS}
        y += _ROW + 8
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">{title}</text>')
        for name, value in values.items():
            y += _ROW
            width = round(_BAR * value / max(values.values()))
            colour = "#1a6fd4" if name == "decklog" else "#9aa5b1"
            shapes += [
                f'<text x="12" y="{y}">{name}</text>',
                f'<rect x="{_LEFT}" y="{y - 13}" width="{width}" height="16" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 6}" y="{y}">{value:,.{0 if value >= 100 else 1}f}</text>',
            ]
    size = f'width="{_LEFT + _BAR + 80}" height="{y + _ROW}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">')
    print(f'<rect {size} fill="white"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
