"""The same job with `async_save` and StatefulDataLoader: a reused stager, one save at a time, two kept."""

import shutil
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.gauges import killing

steps, every = map(int, sys.argv[1:])
data, model = killing.job(steps)
loader = StatefulDataLoader(data, killing.BATCH, shuffle=True)
optimizer = torch.optim.Adam(model.parameters())
stager = DefaultStager(StagingOptions(False, False, False, False))
step, first_epoch, pending, rng = 0, 0, None, None


def state(epoch):
    weights, moments = get_state_dict(model, optimizer)
    # In a tuple, these are pickled whole, and a load need not know their shapes.
    place = (step, epoch, loader.state_dict(), torch.get_rng_state())
    return {"model": weights, "optimizer": moments, "place": place}


def complete():
    return sorted(file.parent for file in Path().glob("step-*/.metadata"))


if found := complete():
    saved = state(0)
    dcp.load(saved, checkpoint_id=found[-1], no_dist=True)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    step, first_epoch, position, rng = saved["place"]
    loader.load_state_dict(position)

for epoch in range(first_epoch, killing.EPOCHS):
    batches = iter(loader)
    if rng is not None:  # Making the iterator draws from it.
        torch.set_rng_state(rng)
        rng = None
    for x, y in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        step += 1
        killing.stepped(step)
        if step % every == 0:
            if pending:
                pending.result()
            for old in complete()[:-1]:
                shutil.rmtree(old)
            pending = dcp.async_save(state(epoch), checkpoint_id=f"step-{step:08}", async_stager=stager, no_dist=True)
if pending:
    pending.result()
killing.finished(model)
