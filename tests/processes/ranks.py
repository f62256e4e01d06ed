"""Two forked processes in one gloo group on loopback."""

import datetime
import os
import uuid

import torch.distributed as dist

from tests.processes.children import PATIENCE, Child


def on_two_ranks(function, folder):
    """What ``function(rank)`` returns on each."""
    meeting_place = (folder / f"group-{uuid.uuid4().hex}").as_uri()

    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        timeout = datetime.timedelta(seconds=PATIENCE)
        dist.init_process_group("gloo", meeting_place, timeout, world_size=2, rank=rank)
        result = function(rank)
        dist.barrier()
        return result

    with Child(run, 0) as first, Child(run, 1) as second:
        return [first.result(), second.result()]
