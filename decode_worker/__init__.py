"""The decode role: it serves the `Generate` stream, and fetches each prompt's KV.

A worker can change its role while it runs, so every prefill and decode worker runs both this code
and `prefill_worker`. The role only decides which requests the router sends to it.
"""
