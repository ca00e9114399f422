"""The engine of both loaders. From the top down, each module uses only those below it:

auto          chooses a loader's policy
loader_state  what `state_dict()` saves, from one epoch to the next
engine        opens an epoch
scheduler     deals out tasks, and gives their batches to the trainer
policies/     torch's order and "auto": who makes which batch, and how far ahead
sharing/      how several jobs make a batch once between them
workers/      the pool, and the loop that each worker runs
delivery/     what the trainer does to a batch that has arrived
source, job   how one worker reads a dataset
resume/       what is saved, and how a sampler goes on from that
accounts/     where the time goes
"""
