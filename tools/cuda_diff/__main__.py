"""Shows how the CUDA that Fusile generates for a fixed corpus differs between two versions, with no GPU.

    python -m tools.cuda_diff                              # HEAD against the working tree
    python -m tools.cuda_diff main~3 main --only softmax --diff

A version is a commit, or a folder that holds pyproject.toml and src. Three things are compared for each case: its
kernels, its launches (their order, grid, block, cluster and shared memory, and the library calls between them), and
its host programs. The device headers are compared once. Comments and the names of variables do not count.
The exit status is 1 if anything differs, or if a case fails on either side.
"""

import argparse
import sys

from tools.cuda_diff.compare import differences
from tools.cuda_diff.versions import REPOSITORY, listings_of


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("cuda_diff", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old", nargs="?", default="HEAD", help="by default, HEAD")
    parser.add_argument("new", nargs="?", default=str(REPOSITORY), help="by default, the working tree")
    parser.add_argument("--only", default="", help="take the cases whose names contain one of these, as in a,b")
    parser.add_argument("--diff", action="store_true", help="print a unified diff of everything that differs")
    parser.add_argument(
        "--renamed",
        nargs=2,
        action="append",
        default=[],
        metavar=("OLD", "NEW"),
        help="a function or a type of the headers, or a helper of host programs, has a new name; may be repeated",
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    old, new = (listings_of(version, arguments.only) for version in (arguments.old, arguments.new))
    changed = 0
    for case in new:
        found = differences(old[case], new[case], dict(arguments.renamed))
        changed += bool(found)
        verdict = f"DIFFERS: {', '.join(found)}" if found else "same"
        print(f"{case:<52}{len(new[case].kernels) or '':>4}  {verdict}")
        if arguments.diff:
            for part, diff in found.items():
                print(f"--- {arguments.old}: {case}: {part}\n+++ {arguments.new}: {case}: {part}\n{diff}")
    kernels = sum(len(listing.kernels) for listing in new.values())
    print(f"{changed} of {len(new)} entries differ. The new version has {kernels} kernels.")
    return int(changed > 0)


if __name__ == "__main__":
    sys.exit(main())
