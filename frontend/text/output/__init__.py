"""From generated tokens to text, reasoning, tool calls and logprobs."""
