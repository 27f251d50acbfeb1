"""How services find workers: the `Discovery` protocol, and one file for each back end."""
