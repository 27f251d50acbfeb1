"""Fetches and runs the third-party programs that tests need, such as etcd and Chromium."""
