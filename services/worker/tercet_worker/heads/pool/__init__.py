"""The head that pools an input into a vector or into scores."""
