"""The embed worker, which serves embeddings and reranking. It keeps nothing between steps."""
