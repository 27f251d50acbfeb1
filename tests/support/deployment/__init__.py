"""Runs the Compose file and the Helm chart without Docker or a kubelet, in Linux namespaces."""
