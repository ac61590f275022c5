"""Behaviour cloning from a dataset of vector observations, in any format that mmreplay imports."""

import argparse
from pathlib import Path

import torch
from torch import nn

import mmreplay
from mmreplay.integrations.torch import to_torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset", help="such as a D4RL file or a Minari folder")
parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/offline"))
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

store = args.folder / "-".join(Path(args.dataset).resolve().parts[1:])[-200:]
if not store.exists():
    print(mmreplay.import_dataset(args.dataset, store))

with mmreplay.open(store, "r", seed=0) as replay:
    actions = torch.as_tensor(replay.column("action"))
    discrete = not actions.is_floating_point()
    outputs = int(actions.max()) + 1 if discrete else actions[0].numel()
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Flatten(), nn.LazyLinear(256), nn.ReLU(), nn.Linear(256, outputs))
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)

    for epoch in range(1, args.epochs + 1):
        total, seen = 0.0, 0
        batches = map(to_torch, replay.epochs(256, fields=("obs", "action")))
        for batch in mmreplay.Prefetch(batches):  # the next is decoded while this one is used
            output = policy(batch.obs.float())
            if discrete:
                loss = nn.functional.cross_entropy(output, batch.action.long())
            else:
                loss = nn.functional.mse_loss(output, batch.action.float().view_as(output))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, seen = total + loss.item() * len(batch), seen + len(batch)
        print(f"epoch {epoch}: loss {total / seen:.4f}")
torch.save(policy.state_dict(), args.folder / "policy.pt")
