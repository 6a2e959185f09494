"""Every rank runs this file, which imports only the chosen framework."""

import elaunch

from .settings import Settings

if __name__ == "__main__":
    settings = elaunch.recipe_settings(Settings)
    if settings.framework == "jax":
        from .with_jax.train import train
    else:
        from .with_torch.train import train
    train(settings)
