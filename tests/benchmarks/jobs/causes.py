"""`causes.py LOOP CAUSE [fixed]`: a training that one thing slows, before or after the advice.

The model sleeps in place of a GPU's work, so that other programs hardly change a step's time.
"""

import gc
import sys
import time

import torch
import torch.distributed as dist

LOOP, CAUSE, IS_FIXED = sys.argv[1], sys.argv[2], bool(sys.argv[3:])
WORKERS = 4 if CAUSE == "input" and IS_FIXED else 0
heap = [[] for _ in range(2_000_000 * (CAUSE == "gc"))]
state = torch.ones(60_000_000 * (CAUSE == "checkpoint"))


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.15 * (CAUSE == "input"))
        return {"row": torch.ones(8)}


class Net(torch.nn.Linear):
    def forward(self, row):
        time.sleep(0.1)
        return {"loss": super().forward(row).sum()}


def after(step):
    if step == 3:
        print("ready", flush=True)
    if CAUSE == "gc" and not IS_FIXED and step % 4 == dist.get_rank() * 2:  # The ranks take turns.
        gc.collect()
    if CAUSE == "checkpoint" and dist.get_rank() == 0 and step % (300 if IS_FIXED else 5) == 4:
        torch.save(state, "state.pt")


def ddp():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Net(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(torch.utils.data.DataLoader(Rows(), num_workers=WORKERS)):
        model(**batch)["loss"].backward()
        optimizer.step()
        after(step)


def trainer():
    import transformers as hf

    class After(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after(state.global_step)

    settings = {"use_cpu": True, "ddp_backend": "gloo", "report_to": "none", "save_strategy": "no"}
    arguments = hf.TrainingArguments(
        "out", per_device_train_batch_size=1, dataloader_num_workers=WORKERS, **settings
    )
    hf.Trainer(Net(8, 1), arguments, train_dataset=Rows(), callbacks=[After()]).train()


def lightning():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(8, 1)

        def training_step(self, batch):
            after(self.global_step)
            return self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    loader = torch.utils.data.DataLoader(Rows(), num_workers=WORKERS)
    Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True).fit(Module(), loader)


globals()[LOOP]()
