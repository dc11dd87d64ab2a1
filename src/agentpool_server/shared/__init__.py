"""Code that several protocols use. Like them, it reaches a pool only through `agentpool.service`."""
