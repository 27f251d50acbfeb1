"""Other projects' servers as engines: each is asked over HTTP, in token ids."""
