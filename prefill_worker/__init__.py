"""The prefill role: it queues and computes a prompt's KV, and serves it to another worker.

Decode workers run this code too. It is how they serve a cached prefix or a migrating request's KV.
"""
