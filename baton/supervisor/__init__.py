"""`baton serve`: plans a cluster on this machine (`plan.py`) and supervises it (`cluster.py`)."""
