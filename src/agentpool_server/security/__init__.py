"""The checks that every request passes, whatever its protocol."""
