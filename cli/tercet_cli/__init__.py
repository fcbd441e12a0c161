"""The `tercet` command."""

SERVER_COMMANDS = ("serve", "scheduler", "front", "worker", "drafter")  # They run until a signal stops them.
