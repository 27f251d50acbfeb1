"""From messages to tokens, and from tokens to text. Knows nothing of HTTP or workers."""
