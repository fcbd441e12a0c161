"""The scheduler: owns requests, text and block ids, and tells workers what to run."""
