"""The APIs that clients speak, with a folder for each API that generates text.

In each folder, `body.py` turns the JSON body into a `GenerationRequest`, and `reply.py` turns the
output deltas into the response. The sampling parameters of all APIs are in `api/body.py`.
"""
