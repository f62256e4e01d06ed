"""Forked processes in one gloo group on loopback."""

import contextlib
import datetime
import os
import uuid

import torch.distributed as dist

from tests.buffers.processes.children import PATIENCE, Child


def on_two_ranks(function, folder):
    return on_ranks(2, function, folder)


def on_ranks(count, function, folder):
    """What ``function(rank)`` returns on each."""
    meeting_place = (folder / f"group-{uuid.uuid4().hex}").as_uri()

    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        timeout = datetime.timedelta(seconds=PATIENCE)
        dist.init_process_group("gloo", meeting_place, timeout, world_size=count, rank=rank)
        result = function(rank)
        dist.barrier()
        return result

    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child(run, rank)) for rank in range(count)]
        return [child.result() for child in children]
