"""A tiny GPT-2 on text, under Hugging Face's Trainer. With `adapted`, it has the callback.

With `own`, it has the callback and a setting that leaves it only the Trainer's own checkpoints.
"""

import hashlib
import sys
from pathlib import Path

import torch
import transformers
from script import note, rank_fault
from transformers.trainer_utils import get_last_checkpoint

TEXT = torch.tensor(list(Path(__file__).read_bytes()))
ROWS = [{"input_ids": row, "labels": row} for row in TEXT.unfold(0, 16, 4)]


class RankFaults(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        rank_fault(state.global_step)
        note("step", step=state.global_step)


transformers.set_seed(0)
config = transformers.GPT2Config(
    vocab_size=128, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
arguments = transformers.TrainingArguments(
    "out",
    max_steps=int(sys.argv[2]),
    per_device_train_batch_size=2,
    save_steps=5,
    eval_strategy="steps",
    eval_steps=8,
    logging_steps=2,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
    auto_find_batch_size=sys.argv[1] == "own",
)
trainer = transformers.Trainer(
    model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:8], callbacks=[RankFaults()]
)
if sys.argv[1] in ("adapted", "own"):
    from elaunch.adapters.transformers import ElaunchCallback

    trainer.add_callback(ElaunchCallback())
    trainer.train()
else:
    Path("out").mkdir(exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
note("end", step=trainer.state.global_step, digest=hashlib.sha256(weights).hexdigest())
