"""The command line: `python -m benchmarks COMMAND`."""

import sys

from benchmarks.commands import main

main(sys.argv[1:])
