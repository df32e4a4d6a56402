"""dtrain's loader and meter in a plain DDP loop of your own.

    python examples/own_loop.py
    torchrun --nproc_per_node=2 examples/own_loop.py

The batch size is global, so any number of ranks trains on the same batches, and scores each validation image once.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dtrain

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)

torch.manual_seed(0)
layers = [nn.Conv2d(3, 16, 5, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 5), nn.ReLU(), nn.AdaptiveMaxPool2d(1)]
model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)

ddp_model = model
if dist.is_torchelastic_launched():
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ddp_model = nn.parallel.DistributedDataParallel(model)

# The loaders take their rank from the process group, and give normalised images that are on the device.
train_loader = dtrain.Loader("shapes", batch_size=64, augment="padded-crop")
val_loader = dtrain.Loader("shapes", batch_size=128, train=False)

for epoch in range(3):
    train_loader.set_epoch(epoch)
    for images, labels in train_loader:
        # With this weight, DDP's average over the ranks is the global batch's mean, even if their parts are uneven.
        loss = F.cross_entropy(ddp_model(images), labels) * train_loader.loss_weight
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    top1 = dtrain.AverageMeter()
    with torch.no_grad():
        for images, labels in val_loader:  # the bare model, because ranks may differ in their number of batches
            top1.update(dtrain.accuracy(model(images), labels)[0], len(labels))
    top1.all_reduce()
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"epoch {epoch + 1}: top1 {top1.avg:.2f} on {top1.count} images")

if dist.is_initialized():
    dist.destroy_process_group()
