"""The drafter: proposes tokens for workers to verify. No answer depends on it."""
