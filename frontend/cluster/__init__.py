"""The workers and models that this frontend knows, and its connections to them."""
