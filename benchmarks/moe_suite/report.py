"""The measurements as Markdown."""

from moe_suite.cases import Cell
from moe_suite.measure import Measurements, Time


def peers(times: dict[str, Time]) -> dict[str, Time]:
    return {name: time for name, time in times.items() if name not in ("ours", "copy")}


def best_peer(times: dict[str, Time]) -> tuple[str, float]:
    busy, name = min((time.busy, name) for name, time in peers(times).items())
    return name.split()[0], busy


def share(results: Measurements, cell: Cell, busy: float) -> float:
    return 100 * cell.least_bytes / results.copy_rate / busy


def table(header: str, rows: list[list[str]]) -> str:
    names = header.split(", ")
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])


def render(results: Measurements) -> str:
    unit, scale = ("us", 1) if results.on_gpu else ("ms", 1e-3)
    busy_rows, wall_rows = [], []
    for cell, times in results.times.items():
        ours = times["ours"]
        peer, peer_time = best_peer(times)
        columns = times["copy"].busy, times["eager"].busy, peer_time, ours.busy
        copy, eager, best, mine = (f"{time * scale:.1f}" for time in columns)
        limit_share = f"{share(results, cell, ours.busy):.0f}%"
        gain = f"{peer_time / ours.busy:.2f}x"
        busy_rows.append(
            [cell.op, cell.case.name, copy, eager, f"{best} {peer}", mine, limit_share, gain]
        )
        if ours.wall is not None:
            compiled = min(
                time.wall or 0 for name, time in times.items() if name.startswith("compile")
            )
            walls = (f"{wall:.0f}" for wall in (times["eager"].wall, compiled, ours.wall))
            wall_rows.append([cell.op, cell.case.name, *walls, f"{compiled / ours.wall:.1f}x"])

    parts = [
        f"{results.machine}. A large copy moves {results.copy_rate / 1e3:.0f} GB/s. "
        f"Times are in {unit}.",
        table("operator, case, copy, eager, best peer, ours, of the limit, gain", busy_rows),
    ]
    if wall_rows:
        parts += [
            "Wall time from Python, in us:",
            table("operator, case, eager, compile, ours, gain", wall_rows),
        ]
    return "\n\n".join(parts)
