"""`baton autoscale`: sizing the pools of a live cluster."""
