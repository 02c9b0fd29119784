"""Hugging Face Trainer, with the costs that parts.py describes."""

import parts
import torch
import transformers as hf
from parts import given


class Model(parts.Model):
    def state_dict(self, *arguments, **options):
        parts.Slowly().__reduce__()
        return super().state_dict(*arguments, **options)


class Steps(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        parts.on_step(state.global_step)

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = parts.is_done(state.global_step)

    def on_train_end(self, *_, **__):
        parts.report()


arguments = hf.TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=10_000,
    per_device_train_batch_size=1,
    dataloader_num_workers=int(given("workers")),
    save_strategy="steps" if given("save_every") else "no",
    save_steps=given("save_every", 500),
    save_total_limit=1,
    disable_tqdm=True,
    report_to="none",
)
trainer = hf.Trainer(Model(), arguments, train_dataset=parts.Rows(10_000), callbacks=[Steps()])
parts.before_training()
trainer.train()
torch.distributed.barrier()
