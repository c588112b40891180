"""Times the MoE permute operators beside their best PyTorch forms and a plain copy.

Runs on the engine that ANYNPU_ENGINE picks. Every result is checked before it is timed.
"""

import argparse
from pathlib import Path

from moe_suite import chart, measure, report
from moe_suite.cases import GPU_CASES, HOST_CASES, OPERATORS, Cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", metavar="NAME", help="only these cases")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the table, as SVG")
    options = parser.parse_args()

    import torch_npu  # Not at the top: the processes that time PyTorch load this file too.

    on_gpu = torch_npu._C._engine_name() == "cuda"
    cases = {case.name: case for case in (GPU_CASES if on_gpu else HOST_CASES)}
    if unknown := set(options.cases or []) - set(cases):
        parser.error(f"no case {', '.join(sorted(unknown))}; there are {', '.join(cases)}")
    cells = [Cell(op, cases[name]) for op in OPERATORS for name in options.cases or cases]

    results = measure.everything(cells, on_gpu)
    print(report.render(results))
    if options.chart:
        options.chart.write_text(chart.render(results))


if __name__ == "__main__":
    main()
