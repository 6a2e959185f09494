"""The `elaunch` command. Each subcommand imports what it needs, so the quick ones stay quick."""
