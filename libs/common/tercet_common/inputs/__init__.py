"""What the scheduler and the workers must agree on about images and prompt embeddings. None needs torch."""
