"""Inputs that tests generate: model files, certificates, traces and malformed messages."""
