"""The agent: one for each node. It runs the node's workers and reports to the supervisor."""
