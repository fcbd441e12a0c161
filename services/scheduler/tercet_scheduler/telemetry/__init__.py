"""What operators learn of each request: histograms, a line in the log, and a trace."""
