"""The settings of each service, and where their values come from."""
