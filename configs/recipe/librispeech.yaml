# Speech recognition: a Conformer-CTC on LibriSpeech, or with no data given, on synthetic speech
entry:
  module: elaunch.recipes.librispeech.with_${recipe.framework}.train
  schema: elaunch.recipes.librispeech.settings:Settings

data: null              # a LibriSpeech folder; mini or train-clean-100 to download; null: synthetic
steps: 800              # raise it to extend a finished run
size: tiny              # tiny (for CPUs), small, or reference (MLCommons AlgoPerf)
framework: torch        # torch or jax
optimizer: adamw        # adamw, or with jax, shampoo

batch_size: null        # utterances per step, over all ranks; null: set by size
learning_rate: null     # the peak, reached at the end of the warm-up; null: set by size
warmup_steps: null      # then the rate falls as 1 / sqrt(step); null: set by size
weight_decay: 0.01      # decoupled, as in AdamW, on every weight
max_gradient_norm: 1.0  # gradients are clipped to this norm
spec_augment: true      # mask random frequency bands and time spans of the training features
seed: 0                 # for the weights, the order of the data, SpecAugment and dropout

eval_every: 200         # steps between evaluations
eval_sample: 64         # utterances scored per set; the last evaluation takes all held-out ones

loader_workers: null    # loading processes (jax: threads) per rank; null: 4 with a GPU, else 0
cache: null             # for downloaded and generated data; null: elaunch in the user's cache
mirror: https://www.openslr.org/resources  # where named sets are downloaded from
