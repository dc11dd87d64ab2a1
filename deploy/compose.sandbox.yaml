# Lets bubblewrap make its namespaces, so that shell commands are confined. Add it with a second `--file`.
# It lifts Docker's filters from the container, which stays a plain user without capabilities. See docs/guides/sandbox.md.
services:
  agentpool:
    security_opt: ["seccomp=unconfined", "apparmor=unconfined", "systempaths=unconfined"]
