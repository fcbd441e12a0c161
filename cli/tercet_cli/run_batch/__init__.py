"""`tercet run-batch`: answers a batch file in OpenAI's format."""
