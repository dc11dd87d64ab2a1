"""Agents that were built elsewhere, as nodes. Each protocol's SDK is imported only when such an agent is used."""
