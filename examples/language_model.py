"""A tiny language model learns from a reward. Generators feed the learner through a queue.

A prompt is a number, and the right answer is that many stars.
"""

import queue

import torch
import torch.multiprocessing as multiprocessing
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from alfbuf import Queue, RaggedSpec, TensorSpec
from alfbuf.data import pack

END = 0
STAR = 1  # The token for the number n is STAR + n.
LARGEST = 4  # the largest number in a prompt
LONGEST = 8  # the most tokens in a sequence
GENERATORS = 2
GROUP = 16
BATCH_SIZE = 64
MAX_TOKENS = 32
STEPS = 120
WIDTH = 32

# Beside each token are the one that the model chose after it, and that choice's log-probability.
ANSWER = {
    "tokens": RaggedSpec((), "int64"),
    "next_tokens": RaggedSpec((), "int64"),
    "log_probs": RaggedSpec(()),
    "reward": TensorSpec(()),
    "advantage": TensorSpec(()),
}


class Model(nn.Module):
    """One layer of attention, which keeps the sequences of a row apart."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(STAR + LARGEST + 1, WIDTH)
        self.positions = nn.Embedding(MAX_TOKENS, WIDTH)
        self.attention = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, 2))

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, sequence_ids: torch.Tensor
    ) -> torch.Tensor:
        """The log-probabilities of END and STAR, ``[rows, tokens, 2]``."""
        x = self.tokens(tokens) + self.positions(positions)
        may_attend = (sequence_ids[:, :, None] == sequence_ids[:, None]).tril()
        x = x + scaled_dot_product_attention(*self.attention(x).chunk(3, -1), may_attend)
        return self.head(x).log_softmax(-1)


@torch.no_grad()
def answer(model: Model) -> dict:
    """A group of answers to each prompt. An answer's advantage is over the others of its group."""
    numbers = torch.arange(1, LARGEST + 1).repeat_interleave(GROUP)
    tokens = STAR + numbers[:, None]
    log_probs = []
    for length in range(1, LONGEST + 1):
        choices = model(tokens, torch.arange(length), torch.zeros_like(tokens))[:, -1]
        chosen = choices.exp().multinomial(1)
        log_probs.append(choices.gather(1, chosen))
        tokens = torch.cat([tokens, chosen], 1)
    stars = (tokens[:, 1:] == STAR).cumprod(1).sum(1)
    lengths = (stars + 1).clamp(max=LONGEST).tolist()
    rewards = (stars == numbers).float().view(LARGEST, GROUP)

    def cut(rows: torch.Tensor) -> list[torch.Tensor]:
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    return {
        "tokens": cut(tokens),
        "next_tokens": cut(tokens[:, 1:]),
        "log_probs": cut(torch.cat(log_probs, 1)),
        "reward": rewards.flatten(),
        "advantage": (rewards - rewards.mean(1, keepdim=True)).flatten(),
    }


def generate(model: Model, answers: Queue, seed: int) -> None:
    torch.manual_seed(seed)
    try:
        while True:
            answers.put_batch(answer(model))  # which waits while the learner is behind
    except queue.Full:  # The learner has closed the queue.
        return


def learn(model: Model, answers: Queue) -> float:
    """Gives the share of right answers at the end."""
    optimizer = torch.optim.Adam(model.parameters(), 1.5e-3)
    rewards = []
    for step in range(1, STEPS + 1):
        packed = pack(answers.get_batch(BATCH_SIZE, timeout=60), MAX_TOKENS)
        batch = packed.batch
        choices = model(batch["tokens"], packed.positions, packed.sequence_ids)
        log_probs = choices.gather(2, batch["next_tokens"][..., None])[..., 0]
        # The answers came from weights that are a few steps old.
        ratios = (log_probs - batch["log_probs"]).exp()
        advantages = batch["advantage"][packed.sequence_ids]
        gains = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        entropies = -(choices.exp() * choices).sum(-1)
        optimizer.zero_grad()
        (-gains - 0.1 * entropies)[packed.mask].mean().backward()
        optimizer.step()
        rewards.append(batch["reward"].mean().item())
        if step % 20 == 0:
            print(f"step {step}: {rewards[-1]:.0%} right, in {len(packed.positions)} rows")
    return sum(rewards[-10:]) / 10


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = Model().share_memory()  # so the generators always have the newest weights
    answers = Queue(ANSWER, BATCH_SIZE)
    generators = [
        multiprocessing.Process(target=generate, args=(model, answers, seed))
        for seed in range(GENERATORS)
    ]
    for generator in generators:
        generator.start()
    try:
        right = learn(model, answers)
    finally:
        answers.close()
        for generator in generators:
            generator.join()
    assert right > 0.4  # With no regard to the prompt, a quarter would be right.


if __name__ == "__main__":
    main()
