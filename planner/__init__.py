"""Capacity tools: `baton bench`, `baton replay` and `baton autoscale`, one in each folder."""
