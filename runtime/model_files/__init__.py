"""Finds a model's files (`locate.py`), and reads its tokenizer and templates (`text_files.py`)."""
