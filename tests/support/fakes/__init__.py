"""Stand-ins for servers and components, which a test can inspect and control."""
