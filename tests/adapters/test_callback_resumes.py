"""A training that fails at every step must end as if it had never failed."""

import random

import pytest
import torch
import transformers
from in_process import Run
from lightning.pytorch import callbacks
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader, Sampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore")

AUGMENT = {"data": {"augment": True}}
STREAM = {"data": {"augment": True, "stream": True}}
EVALUATE = {"eval_strategy": "steps", "eval_steps": 2}
BEST = {**EVALUATE, "save_steps": 2, "load_best_model_at_end": True, "save_total_limit": 1}
WORKERS = {"num_workers": 1, "persistent_workers": True}


class ShrinksEachEpoch(transformers.TrainerCallback):
    """It changes the weights in a hook that runs again on a resume, and has a state of its own."""

    def __init__(self):
        self.epochs = 0

    def on_epoch_begin(self, args, state, control, model, **_):
        self.epochs += 1
        with torch.no_grad():
            model.last.weight *= 1 - 0.1 * self.epochs + 0.01 * torch.rand(())

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class MasksInputs:
    """It masks with Hugging Face's collator, which makes its generator when it is first called."""

    def __init__(self):
        words = models.WordLevel({word: number for number, word in enumerate("_?abcd")}, "_")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(words), pad_token="_", mask_token="?"
        )
        self.data_collator = transformers.DataCollatorForLanguageModeling(
            tokenizer, mlm_probability=0.5, seed=7
        )

    def __call__(self, rows):
        batch = torch.utils.data.default_collate(rows)
        return batch | {"x": batch["x"] * self.data_collator([[2, 3, 4, 5]])["input_ids"] / 4}


def with_collator(trainer):
    trainer.data_collator = MasksInputs()


def with_outer_parameter(trainer):
    scale = torch.nn.Parameter(torch.ones(()))
    trainer.optimizer = torch.optim.AdamW([*trainer.model.parameters(), scale], lr=0.05)
    trainer.model.last.register_forward_hook(lambda layer, inputs, output: output * scale)
    trainer.optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())


TRAINER = {
    "seeded collator": {**EVALUATE, "adapt": with_collator},
    "outer parameter": {"adapt": with_outer_parameter},
    "plain": {},
    "epochs": {
        "max_steps": -1,
        "num_train_epochs": 2,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
    },
    "augmented": {**AUGMENT, "eval_on_start": True, **EVALUATE},
    "workers": {
        **AUGMENT,
        **EVALUATE,
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
    },
    "stream": STREAM,
    "unseeded sampler": {
        "accelerator_config": {"use_seedable_sampler": False},
        "dataloader_drop_last": True,
    },
    "bf16": {"bf16": True},
    "lora": {"lora": True},
    "plateau": {
        **EVALUATE,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "metric_for_best_model": "loss",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
    },
    "best model": {**BEST, "greater_is_better": True, "metric_for_best_model": "loss"},
    "early stop": lambda: {
        **BEST,
        "max_steps": 40,
        "callbacks": [transformers.EarlyStoppingCallback(3, 10.0)],
    },
    "epoch hook": lambda: {"callbacks": [ShrinksEachEpoch()]},
}


class CountingSampler(Sampler):
    def __init__(self):
        self.epoch, self.random = 0, random.Random(3)

    def __iter__(self):
        self.epoch += 1
        return iter(self.random.sample(range(self.epoch, 22), 15))

    def __len__(self):
        return 15


class WithHooks:
    """It needs its epoch hook after a resume, and keeps a value in Lightning's checkpoints."""

    extra = 0.0

    def on_train_epoch_start(self):
        self.scale = 1 + self.current_epoch
        with torch.no_grad():
            self.net.last.weight *= 0.9

    def training_step(self, batch, index):
        loss = super().training_step(batch, index) * self.scale * (1 + index)
        self.extra += loss.item()
        return loss

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = self.extra

    def on_load_checkpoint(self, checkpoint):
        self.extra = checkpoint["extra"]


class WithBatchNorm:
    def __init__(self):
        super().__init__()
        self.net.drop = torch.nn.BatchNorm1d(8)

    def on_train_epoch_end(self):
        self.zero_grad()  # Lightning's extra epoch for the statistics would apply them again.


class ByHand:
    automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()
        self.lr_schedulers().step()


class Unfreezes(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.first)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.first, optimizer)


class TrainsWhatIsNotFrozen:
    def configure_optimizers(self):
        return torch.optim.AdamW([it for it in self.parameters() if it.requires_grad], lr=0.05)


def stateful(rows):
    return StatefulDataLoader(rows, batch_size=3, shuffle=hasattr(rows, "__len__"))


def saver(**options):
    return callbacks.ModelCheckpoint("out", monitor="held_out", save_last=True, **options)


EPOCHS = {"max_steps": -1, "max_epochs": 3}
LIGHTNING = {
    "plain": {},
    "plateau": {**EPOCHS, "plateau": True},
    "augmented": {**AUGMENT, "validate": True, "val_check_interval": 3, "limit_train_batches": 7},
    "workers": {**AUGMENT, "loader": WORKERS, "validate": WORKERS},
    "stream": {**STREAM, **EPOCHS, "validate": True},
    "stateful loader": {**AUGMENT, "loader": stateful},
    "weighted": lambda: {
        "loader": {"shuffle": False, "sampler": WeightedRandomSampler([1] * 22, 20)}
    },
    "own generator": lambda: {"loader": {"generator": torch.Generator().manual_seed(5)}},
    "own sampler": lambda: {"loader": {"shuffle": False, "sampler": CountingSampler()}},
    "two loaders": {
        "loader": lambda rows: [DataLoader(rows, size, shuffle=True) for size in (8, 3)]
    },
    "bf16": {"precision": "bf16-mixed", "gradient_clip_val": 0.1},
    "lora": {"lora": True},
    "hooks": {"mixin": WithHooks, "reload_dataloaders_every_n_epochs": 1},
    "manual": {"mixin": ByHand, "accumulate_grad_batches": 1},
    "best model": lambda: {**EPOCHS, "validate": True, "callbacks": [saver(mode="max")]},
    "early stop": lambda: {
        "max_steps": 40,
        "validate": True,
        "val_check_interval": 4,
        "callbacks": [callbacks.EarlyStopping("held_out", min_delta=10, patience=3)],
    },
    "averaging": lambda: {"callbacks": [callbacks.EMAWeightAveraging(decay=0.5)], "validate": True},
    "averaging of batch norms": lambda: {
        **EPOCHS,
        "mixin": WithBatchNorm,
        "loader": {"drop_last": True},
        "callbacks": [callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None)],
    },
    "unfreezing": lambda: {"mixin": TrainsWhatIsNotFrozen, "callbacks": [Unfreezes()]},
    "growing batches": lambda: {
        "accumulate_grad_batches": 1,
        "max_steps": 14,
        "callbacks": [callbacks.GradientAccumulationScheduler({0: 1, 1: 3})],
    },
    "progress bar": {"enable_progress_bar": True, "validate": True},
    "other package": {"package": "pytorch_lightning"},
}
CASES = [
    pytest.param(framework, options, id=f"{framework}: {name}")
    for framework, cases in (("trainer", TRAINER), ("lightning", LIGHTNING))
    for name, options in cases.items()
]


def saved_steps(run):
    return {
        path.name: torch.load(path)["global_step"] if path.suffix == ".ckpt" else None
        for path in (run.folder / "out").iterdir()
    }


@pytest.mark.parametrize(("framework", "options"), CASES)
def test_a_failure_at_every_step_changes_nothing(tmp_path, framework, options):
    calm, run = Run(tmp_path / "calm", framework), Run(tmp_path / "run", framework)
    expected = calm.attempt(options)
    assert 4 < expected["step"] < 40
    for step in range(1, expected["step"]):
        run.crash(options, step)
    assert run.attempt(options) == expected
    assert run.batches == calm.batches
    assert "exact" not in run.messages

    # That training has ended is recorded, and the code after it sees the same results.
    assert run.attempt(options) == expected
    assert run.batches == calm.batches
    if (calm.folder / "out").exists():
        assert saved_steps(run) == saved_steps(calm)


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_the_callback_does_not_change_what_the_framework_computes(tmp_path, framework):
    options = BEST if framework == "trainer" else {"validate": True, **AUGMENT}
    alone = Run(tmp_path / "alone", framework).attempt({**options, "callback": False})
    assert Run(tmp_path / "run", framework).attempt(options) == alone
