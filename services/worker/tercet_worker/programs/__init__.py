"""Everything that runs on the devices. All of it is compiled ahead of time, so a request cannot compile.

Lowering needs only shapes: the model's weights may be abstract, and the devices compile-only.
"""

from tercet_worker.programs.catalog import Programs, compile_programs, lower_programs
from tercet_worker.programs.lowering import Key

__all__ = ["Key", "Programs", "compile_programs", "lower_programs"]
