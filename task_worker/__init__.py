"""The embed worker, which serves embeddings and reranking. It keeps no KV cache."""
