# Click prediction: DLRM with a sharded table on Criteo's logs, or with no data given, on synthetic clicks
entry:
  module: elaunch.recipes.criteo.train
  schema: elaunch.recipes.criteo.settings:Settings
  requires: [jax, flax, optax]
  extra: jax-recipes

data: null              # a Criteo file, plain or gzip, or a folder of them; null: synthetic
held_out: null          # a file or folder to score; null: files of `data` named test, val, dev or
                        # eval, else its last file, or every 16th row if it has only one file
steps: 500              # raise it to extend a finished run
size: tiny              # tiny (for CPUs), or reference (DLRM-small, with a table of 2 GiB)
framework: jax          # jax
optimizer: adam         # adam, for the MLPs; the table has row-wise Adagrad

batch_size: null        # rows per step, over all ranks; null: set by size
learning_rate: null     # Adam's peak for the MLPs, at the end of the warm-up; null: set by size
warmup_steps: null      # then the rate falls as 1 / sqrt(step); null: set by size
table_learning_rate: null  # for the embedding table's row-wise Adagrad; null: set by size
seed: 0                 # for the weights; the rows come in the order of the files

eval_every: 100         # steps between evaluations
eval_sample: 20000      # held-out rows scored each time; the last evaluation scores all of them

cache: null             # for the generated data; null: elaunch in the user's cache
