"""Rendering a chat with its model's template, while users' text stays text."""
