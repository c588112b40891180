"""Run every operator over seeded random cases, without PyTorch. It suits compute-sanitizer."""

import argparse
import pickle
import sys

from acl_cases import SIZES, Cases
from acl_device import LAYOUTS, Device, Output
from acl_library import library

NO_ENGINE = 77


def run_case(op, seed, layout):
    """Return each output, with whether all engines must agree on its bits."""
    arguments = getattr(Cases(seed), op)()
    with Device() as device:
        arrays = device.run(op, *arguments, layout=layout)
    exact = [argument.exact for argument in arguments if isinstance(argument, Output)]
    return list(zip(arrays, exact, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="passes over all sizes")
    parser.add_argument("--only", nargs="+", metavar="OPERATOR", help="such as MoeTokenPermute")
    parser.add_argument("--verbose", action="store_true", help="name each case before it runs")
    parser.add_argument("--pickle", action="store_true", help="write the outputs to stdout")
    options = parser.parse_args()

    acl = library()
    if acl.aclInit(None) != 0:
        print(acl.message(), file=sys.stderr)
        return NO_ENGINE
    count = 0
    for op in options.only or acl.operators:
        for seed in range(options.rounds * len(SIZES)):
            # Mostly contiguous, since only then do kernels work on the caller's own memory.
            layout = ("contiguous", *LAYOUTS)[count % 5]
            if options.verbose:
                print(op, seed, layout, file=sys.stderr, flush=True)
            outputs = run_case(op, seed, layout)
            if options.pickle:
                pickle.dump((op, seed, outputs), sys.stdout.buffer)
            count += 1
    print(f"ran {count} cases", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
