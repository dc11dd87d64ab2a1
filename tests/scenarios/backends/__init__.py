"""One module for each kind of node that stands behind the protocols. See `tests/scenarios/backend.py`."""
