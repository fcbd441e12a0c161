"""Images and prompt embeddings, from a request to the spans of its prompt."""
