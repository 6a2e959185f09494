"""Access to one node's operating system and hardware."""
