"""The embed role: encoding batches of inputs for frontends."""
