"""Rewrites the tables and the charts of docs/performance.md from the results file."""

import argparse
import sys
from pathlib import Path

from bench import FOLDER, results
from bench.report import page


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m bench.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=results.PATH, metavar="FILE")
    parser.add_argument("--page", type=Path, default=FOLDER.parent / "docs/performance.md", metavar="FILE")
    options = parser.parse_args()
    try:
        merged = results.load(options.results)
        if not merged["cases"]:
            raise ValueError(f"{options.results} has no results; run python3 -m bench.run on a GPU first")
        page.write(merged, options.page)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
