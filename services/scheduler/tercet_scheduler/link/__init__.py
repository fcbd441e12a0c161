"""The link between the scheduler and each front that runs in another process (front.proto)."""
