# Language pre-training: ALBERT with LAMB on plain text, or with no data given, on generated text
entry:
  module: elaunch.recipes.albert.train
  schema: elaunch.recipes.albert.settings:Settings
  requires: [torch]
  extra: torch

data: null              # a UTF-8 text file or a folder of them; null: generated text
steps: 800              # raise it to extend a finished run
size: tiny              # tiny (for CPUs), or reference (ALBERT-base)
framework: torch        # torch
optimizer: lamb         # lamb
precision: auto         # fp32, bf16 or fp16; auto: fp32 on a CPU, bf16 if supported, else fp16

batch_size: null        # sentence pairs per step, over all ranks; null: set by size
micro_batch_size: null  # the most pairs per rank at once; more are accumulated; null: set by size
learning_rate: null     # the peak, reached at the end of the warm-up; null: set by size
warmup_steps: null      # then the rate falls as 1 / sqrt(step); null: set by size
weight_decay: 0.01      # on the matrices
max_gradient_norm: 1.0  # gradients are clipped to this norm
seed: 0                 # for the weights, the order of the data, the masks and the swaps

eval_every: 200         # steps between evaluations
eval_sample: 512        # held-out pairs scored each time

loader_workers: null    # DataLoader processes per rank; null: 4 with a GPU, else 1
cache: null             # for the tokenised text; null: elaunch in the user's cache
