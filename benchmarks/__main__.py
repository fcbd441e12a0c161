"""The command line: `python -m benchmarks COMMAND`."""

import sys

# `gpu` must start where only the kernels' package is installed. The other commands import a whole cell.
if sys.argv[1:2] == ["gpu"]:
    from benchmarks.gpu import command

    command.main(sys.argv[2:])
else:
    from benchmarks import commands

    commands.main(sys.argv[1:])
