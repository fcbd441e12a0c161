"""New weights for a worker that goes on serving: loaded beside those in use, then switched to."""
