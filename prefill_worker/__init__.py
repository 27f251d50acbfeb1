"""Computing blocks for a borrower."""
