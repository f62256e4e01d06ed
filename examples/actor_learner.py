"""Two actors play a contextual bandit and stream their steps to a learner through a Queue.

The queue is short, so actors wait for the learner and their steps are never far off its policy.
"""

import contextlib
import queue

import torch

from alfbuf import Queue, TensorSpec

ARMS = 4
BATCH = 64
UPDATES = 150
STEP = {
    "context": TensorSpec((ARMS,)),
    "action": TensorSpec((), torch.int64),
    "log_prob": TensorSpec(()),
    "reward": TensorSpec(()),
}


def act(policy: torch.nn.Module, steps: Queue, seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    with torch.no_grad(), contextlib.suppress(queue.Full):  # raised once the queue is closed
        while True:
            context = torch.randn(16, ARMS)
            choice = torch.distributions.Categorical(logits=policy(context))
            action = choice.sample()
            steps.put_batch(
                {
                    "context": context,
                    "action": action,
                    "log_prob": choice.log_prob(action),
                    "reward": action == context.argmax(dim=1),
                }
            )


def main() -> None:
    torch.manual_seed(0)
    policy = torch.nn.Linear(ARMS, ARMS).share_memory()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.05)
    steps = Queue(STEP, capacity=2 * BATCH)
    spawn = torch.multiprocessing.get_context("spawn")
    actors = [spawn.Process(target=act, args=(policy, steps, seed), daemon=True) for seed in (1, 2)]
    for actor in actors:
        actor.start()

    for update in range(UPDATES + 1):
        batch = steps.get_batch(BATCH, timeout=120)
        choice = torch.distributions.Categorical(logits=policy(batch["context"]))
        ratio = (choice.log_prob(batch["action"]) - batch["log_prob"]).exp()
        advantage = batch["reward"] - batch["reward"].mean()
        optimizer.zero_grad()
        (-ratio * advantage).mean().backward()
        optimizer.step()
        if update % 50 == 0:
            print(f"update {update}: mean reward {batch['reward'].mean():.2f}")

    steps.close()
    for actor in actors:
        actor.join()


if __name__ == "__main__":
    main()
