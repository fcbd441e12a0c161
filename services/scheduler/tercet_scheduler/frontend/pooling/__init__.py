"""The HTTP routes of pooling models: embeddings, classification, scores and reranking."""
