"""What the benchmarks share: starting servers and peers, sending load, and alternating runs."""
