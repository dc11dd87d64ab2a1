"""One module for each protocol. `tests/scenarios/driver.py` says how to write one."""
