"""Reads each `vllm serve` line of a file as `tercet serve` would, and shows why any is refused.

python -m tests.flag_survey FILE

The file has one command on each line, quoted as for a shell. Nothing is started.
"""

import argparse
import logging
import shlex
from collections import Counter
from pathlib import Path

from tercet_cli.errors import UsageError
from tercet_cli.flags.reader import read_values


def problems_of(line):
    words = shlex.split(line)
    try:
        read_values("serve", "", words[words.index("serve") + 1 :], {})
    except UsageError as error:
        return error.problems
    return ()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    lines = [line for line in parser.parse_args().file.read_text("utf-8-sig").splitlines() if line.strip()]
    logging.disable(logging.WARNING)  # Those are the flags that are ignored.
    refusals = [problems for line in lines if (problems := problems_of(line))]
    print(f"{len(lines) - len(refusals)} of {len(lines)} lines parse")
    for problem, count in Counter(problem for each in refusals for problem in each).most_common():
        print(f"{count:4}  {problem}")


if __name__ == "__main__":
    main()
