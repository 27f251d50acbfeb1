"""What the frontend records about requests: metrics, span attributes and history."""
