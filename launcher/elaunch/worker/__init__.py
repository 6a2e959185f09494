"""The code that runs in a rank: `Job`, the training loop, the sampler and the probe."""
