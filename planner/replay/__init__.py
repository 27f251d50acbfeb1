"""`baton replay`: runs recorded traffic through the real router and schedulers, in simulation."""
