"""What every service shares: settings, discovery, RPC, request types, cards and block names."""
