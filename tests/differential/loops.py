"""The user's own loop: plain, under a governor, and wrapped. Plain runs get no `memory`."""

import torch

import vramgov
from differential.recording import Split


def loss_and_extras(output):
    return output if isinstance(output, tuple) else (output, None)


def _plain_step(recorder, optimizer, batch):
    recorder.job.model.zero_grad()
    optimizer.zero_grad()
    loss, extras = loss_and_extras(recorder.job.loss(batch))
    if loss is not None:
        loss.backward()
        optimizer.step()
    recorder.computed(loss=loss, extras=extras or None)


def step(recorder, memory=None):
    job = recorder.job
    optimizer = job.optimizer(job.model.parameters())
    if memory is None:
        for batch in job.batches:
            recorder.begin()
            _plain_step(recorder, optimizer, batch)
            recorder.end()
        return
    with vramgov.Governor(job.model, optimizer, **memory.options) as governor:
        for index, batch in enumerate(job.batches):
            if budget := memory.new_budget(index):
                governor.budget = budget
            recorder.begin()
            result = governor.step(batch, job.loss)
            recorder.computed(loss=result.loss, extras=result.extras or None)
            has_savings = bool(governor.plan and governor.plan.savings)
            sizes, peak_bytes = result.pieces, result.peak_bytes - recorder.held_bytes
            recorder.run.splits.append(
                Split(index, len(sizes), max(sizes), has_savings, result.note, peak_bytes)
            )
            del result
            recorder.end()


def wrap(recorder, memory):
    job = recorder.job
    optimizer = job.optimizer(job.model.parameters())
    vramgov.wrap(job.model, optimizer, **memory.options)
    try:
        for index, batch in enumerate(job.batches):
            if budget := memory.new_budget(index):
                vramgov.wrap(job.model, optimizer, budget)
            recorder.begin()
            _plain_step(recorder, optimizer, batch)
            recorder.end()
            plan = vramgov.plan_of(job.model)
            recorder.run.splits.append(Split(index, 1, 0, bool(plan and plan.savings), str(plan)))
    finally:
        vramgov.unwrap(job.model)


def evaluate(recorder, memory=None):
    job = recorder.job
    if memory is None:
        for batch in job.batches:
            recorder.begin()
            with torch.no_grad():
                recorder.computed(output=job.loss(batch))
            recorder.end()
        return
    with vramgov.Governor(job.model, **memory.options) as governor:
        for index, batch in enumerate(job.batches):
            if budget := memory.new_budget(index):
                governor.budget = budget
            recorder.begin()
            recorder.computed(output=governor.map(batch, job.loss))
            recorder.end()
