"""The large cases as SVG: a panel for each operator, with bars of the share of the copy limit."""

from html import escape

from moe_suite.cases import OPERATORS
from moe_suite.measure import Measurements
from moe_suite.report import best_peer, share

SERIES = {"anynpu": "#1f6feb", "best PyTorch form": "#8c959f", "eager": "#d0d7de"}
PANEL, LABEL, BAR, GAP, TOP = 215, 75, 11, 9, 78


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def render(results: Measurements) -> str:
    cases = list(dict.fromkeys(cell.case for cell in results.times if not cell.case.small))
    pitch = len(SERIES) * BAR + GAP
    width, height = LABEL + PANEL * len(OPERATORS), TOP + pitch * len(cases)
    bars = {
        cell: [
            share(results, cell, busy)
            for busy in (times["ours"].busy, best_peer(times)[1], times["eager"].busy)
        ]
        for cell, times in results.times.items()
        if cell.case in cases
    }
    scale = (PANEL - 40) / max([100, *(value for values in bars.values() for value in values)])

    title = f"Speed in % of the copy limit ({results.machine})"
    parts = [
        box(0, 0, width, height, "white"),
        text(8, 20, title, 'font-size="14" font-weight="bold"'),
    ]
    for index, (name, colour) in enumerate(SERIES.items()):
        parts += [box(8 + 150 * index, 32, BAR, BAR, colour), text(24 + 150 * index, 42, name)]
    for row, case in enumerate(cases):
        parts.append(text(LABEL - 8, TOP + row * pitch + 20, case.name, 'text-anchor="end"'))
    for column, op in enumerate(OPERATORS):
        parts.append(text(LABEL + column * PANEL, TOP - 8, op, 'font-weight="bold"'))
    for cell, values in bars.items():
        left = LABEL + OPERATORS.index(cell.op) * PANEL
        for index, (value, colour) in enumerate(zip(values, SERIES.values(), strict=True)):
            y = TOP + cases.index(cell.case) * pitch + index * BAR
            parts += [
                box(left, y, value * scale, BAR - 1, colour),
                text(left + value * scale + 3, y + 9, f"{value:.0f}", 'font-size="10"'),
            ]

    style = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {style}>', *parts, "</svg>\n"])
