"""Finding a model's files, and reading its config, tokenizer and chat template."""
