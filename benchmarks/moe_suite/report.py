"""The measurements as Markdown, beside our targets."""

from typing import NamedTuple

from moe_suite.cases import Cell
from moe_suite.measure import Measurements, Time

WALL_TARGET = 2.0  # Against torch.compile.


class Target(NamedTuple):
    share: float | None  # Of the copy limit, in percent.
    gain: float | None  # Over the best peer.


def target(cell: Cell, on_gpu: bool) -> Target:
    """For a GPU, on an H100."""
    ranged = cell.case.local_experts is not None
    if not on_gpu:
        return Target(90, 1)
    if cell.case.small:
        return Target(None, 2.5 if cell.op == "permute" and not ranged else None)
    if cell.op == "permute":
        return Target(89, 1.25 if ranged else 1.1)
    if cell.op == "unpermute_grad":
        return Target(95, 1.15 if ranged else 1.04)
    return Target(97, 1)


def peers(times: dict[str, Time]) -> dict[str, Time]:
    return {name: time for name, time in times.items() if name not in ("ours", "copy")}


def best_peer(times: dict[str, Time]) -> tuple[str, float]:
    busy, name = min((time.busy, name) for name, time in peers(times).items())
    return name.split()[0], busy


def share(results: Measurements, cell: Cell, busy: float) -> float:
    return 100 * cell.least_bytes / results.copy_rate / busy


def judged(value: float, wanted: float | None, digits: int, unit: str) -> str:
    """A figure that falls short, as printed, names its target."""
    missed = wanted is not None and round(value, digits) < wanted
    return f"{value:.{digits}f}{unit}" + (f" **< {wanted:g}**" if missed else "")


def table(header: str, rows: list[list[str]]) -> str:
    names = header.split(", ")
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])


def render(results: Measurements) -> str:
    unit, scale = ("us", 1) if results.on_gpu else ("ms", 1e-3)
    busy_rows, wall_rows = [], []
    for cell, times in results.times.items():
        ours, wanted = times["ours"], target(cell, results.on_gpu)
        peer, peer_time = best_peer(times)
        columns = times["copy"].busy, times["eager"].busy, peer_time, ours.busy
        copy, eager, best, mine = (f"{time * scale:.1f}" for time in columns)
        limit_share = judged(share(results, cell, ours.busy), wanted.share, 0, "%")
        gain = judged(peer_time / ours.busy, wanted.gain, 2, "x")
        busy_rows.append(
            [cell.op, cell.case.name, copy, eager, f"{best} {peer}", mine, limit_share, gain]
        )
        if ours.wall is not None:
            compiled = min(
                time.wall or 0 for name, time in times.items() if name.startswith("compile")
            )
            walls = (f"{wall:.0f}" for wall in (times["eager"].wall, compiled, ours.wall))
            wall_rows.append(
                [cell.op, cell.case.name, *walls, judged(compiled / ours.wall, WALL_TARGET, 1, "x")]
            )

    parts = [
        f"{results.machine}. A large copy moves {results.copy_rate / 1e3:.0f} GB/s. "
        f"Times are in {unit}; a figure below its target is followed by it.",
        table("operator, case, copy, eager, best peer, ours, of the limit, gain", busy_rows),
    ]
    if wall_rows:
        parts += [
            "Wall time from Python, in us:",
            table("operator, case, eager, compile, ours, gain", wall_rows),
        ]
    return "\n\n".join(parts)
