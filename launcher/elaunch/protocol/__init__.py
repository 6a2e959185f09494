"""The messages and records that elaunch's processes share. Nothing here does I/O.

- `events`: what ranks, agents and launchers report.
- `commands`: what the supervisor tells an agent to do.
- `entries`: what the journal stores.
- `joining`: how a launcher sets up its Ray process, and how a follower joins the head.
- `plan`: the parsed settings of a launch.
- `diagnostics`: the stacks, collectives and log matches that events carry.

The other modules are pure helpers that several packages share.
"""
