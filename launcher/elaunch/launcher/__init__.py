"""The launcher checks a launch, starts and reaps the other processes, and writes the journal."""
