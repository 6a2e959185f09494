"""The agent: one per node. It observes, reports and obeys, and decides nothing."""
