"""`python -m benchmarks gpu`. Of Tercet it imports only `tercet_kernels`."""
