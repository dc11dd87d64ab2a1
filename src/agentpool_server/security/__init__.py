"""The checks that apply to every request on every protocol: origin, authentication and size limits."""
