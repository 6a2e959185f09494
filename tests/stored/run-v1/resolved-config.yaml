run:
  name: null
  dir: run
  resume: auto
workers:
  per_node: 2
restart:
  max: null
  reset_after: 1h
timeouts:
  rendezvous: 5m
  first_step: 30m
  step: 10m
  checkpoint: 30m
  shutdown: 25s
  collective: 1h
checkpoint:
  url: null
  every: 1
  keep: 1
  keep_every: null
  keep_best: null
  best_is: min
  max_outage: 30m
  start_from: null
recipe: {}
