"""A training loop of one's own, on accelerate."""

import os

import pauses
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from tqdm.auto import tqdm

accelerator = Accelerator(cpu=True)
set_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
loader = torch.utils.data.DataLoader(torch.randn(160, 4), 4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
accelerator.print(f"Gradient accumulation steps = {accelerator.gradient_accumulation_steps}")
bar = tqdm(total=len(loader), desc="Steps", disable=not accelerator.is_local_main_process)
for step, batch in enumerate(loader):
    pauses.after(step)
    loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    bar.update()
    bar.set_postfix(loss=loss.item(), lr=0.05)
bar.close()
accelerator.save_state("out")
accelerator.end_training()
# gloo's thread may still be freeing its last tensor, which aborts a Python that is finalising.
print(end="", flush=True)
os._exit(0)
