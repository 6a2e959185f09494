"""The launcher: checks the launch, starts the other processes, keeps the journal, reaps all."""
