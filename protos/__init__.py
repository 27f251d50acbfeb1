"""The gRPC contract and its generated stubs. `make protos` regenerates them."""
