"""The commands that operate and measure a cluster."""
