apiVersion: v2
name: baton
description: Serves large language models with prefill and decode in separate worker pools
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"  # From this version, a StatefulSet's pods have their index as a label.
