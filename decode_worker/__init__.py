"""Owning a request: gathering its blocks, generating, and streaming the tokens."""
