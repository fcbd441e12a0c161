"""`tercet self-test`: checks a host from its kernels to a whole cell, and writes a report."""
