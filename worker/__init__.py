"""What every worker does, whatever its role: register, report, lend and borrow."""
