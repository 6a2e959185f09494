"""The memory tier: the format, a rank's client, an agent's server, peers and the uploader."""
