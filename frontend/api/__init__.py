"""The APIs that clients speak. Each turns its body into an `Ask`, and pieces into its reply."""
