"""What all workers share: frontend streams, status, reports, KV tiers and engine adapters."""
