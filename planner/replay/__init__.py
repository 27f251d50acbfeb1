"""`baton replay`: recorded traffic through the real router and schedulers, on a virtual clock."""
