"""Keeps a GPU busy while the host works, by queueing each forward pass behind the step before.

    device   | forward N | sample N | forward N+1                         | sample N+1 | forward N+2
    host                            | complete N, emit, plan N+2, queue |

Only the forward pass runs ahead, and it reads the newest tokens on the device. A step is sampled
once the one before is complete, so penalties, grammars and stop tokens work as in any other step.

- `lookahead.py` plans the following step, and keeps the pages that it uses.
- `policy.py` decides when that is worth doing.
"""
