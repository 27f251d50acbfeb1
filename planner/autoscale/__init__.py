"""`baton autoscale`: sizes the prefill and decode pools of a live cluster."""
