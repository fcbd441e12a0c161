"""The scheduler's state machine: events in, plans out. It has no I/O, clock or thread."""
