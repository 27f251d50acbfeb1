"""The gRPC layer that all services share: clients, servers, heartbeats, TLS and messages."""
