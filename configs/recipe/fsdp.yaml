# A GPT-2-style language model with fully sharded state and EMA weights, in PyTorch or JAX
entry:
  module: elaunch.recipes.fsdp.with_${recipe.framework}.train
  schema: elaunch.recipes.fsdp.settings:Settings
  may_change: [pipeline_stages, tensor_ranks]

data: null              # a UTF-8 text file or a folder of them; null: generated text
steps: 300              # raise it to extend a finished run
size: tiny              # tiny (for CPUs) or reference (GPT-2 small)
framework: torch        # torch (FSDP2) or jax
optimizer: adamw        # adamw
precision: auto         # fp32 or bf16 for the forward and backward passes; auto: bf16 if supported

pipeline_stages: 1      # torch only: each stage has some of the layers
tensor_ranks: 1         # torch only: ranks that split each block's heads and matrices

batch_size: null        # windows of text per step, over all ranks; null: set by size
micro_batch_size: 16    # the most windows that a device takes at once; more are accumulated
learning_rate: null     # the peak, reached at the end of the warm-up; null: set by size
warmup_steps: null      # then the rate falls as 1 / sqrt(step); null: set by size
weight_decay: 0.1       # AdamW's, on matrices only
max_gradient_norm: 1.0  # gradients are clipped to this norm
ema_decay: null         # the decay per step of the weights' moving average; null: set by size
seed: 0                 # for the weights and the order of the data

eval_every: 100         # steps between evaluations
eval_sample: 256        # held-out windows to score, evenly spaced; null: all

cache: null             # for the tokenised text; null: elaunch in the user's cache
