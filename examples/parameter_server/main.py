"""A trainer pushes its weights to inference actors, one of which is killed and recovers.

    python examples/parameter_server/main.py

The model is a small transformer that learns to reverse a row of digits.
"""

import asyncio
import time

import torch
from torch import nn

from towline import actors

DIGITS, LENGTH, WIDTH = 10, 6, 64
ROUNDS, STEPS = 4, 5


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits = nn.Embedding(DIGITS, WIDTH)
        self.places = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(self.digits(rows) + self.places))


class Weights(actors.Actor):
    """Holds the latest weights, for replicas that start later."""

    def __init__(self) -> None:
        self.latest: tuple[int, dict[str, torch.Tensor]] | None = None

    def put(self, version: int, state: dict[str, torch.Tensor]) -> None:
        self.latest = version, state

    def get(self) -> tuple[int, dict[str, torch.Tensor]] | None:
        return self.latest


class Replica(actors.Actor):
    def __init__(self, weights: actors.ActorRef) -> None:
        torch.set_num_threads(1)
        self.weights, self.model, self.version = weights, Reverser().eval(), 0

    async def on_start(self) -> None:
        """A restart loses an actor's state, so it catches up before it takes calls."""
        if latest := await self.weights.get():
            self.load(*latest)

    def load(self, version: int, state: dict[str, torch.Tensor]) -> None:
        self.model.load_state_dict(state, assign=True)  # Uses the tensors where they arrived.
        self.version = version

    def predict(self, rows: torch.Tensor) -> tuple[int, torch.Tensor]:
        with torch.no_grad():
            return self.version, self.model(rows)


def train(model: Reverser, optimizer: torch.optim.Optimizer) -> None:
    for _ in range(STEPS):
        rows = torch.randint(DIGITS, (32, LENGTH))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(rows).transpose(1, 2), rows.flip(1)).backward()
        optimizer.step()


async def examine(replicas: list[actors.ActorRef], model: Reverser) -> None:
    rows = torch.randint(DIGITS, (200, LENGTH))
    for number, replica in enumerate(replicas):
        version, logits = await replica.predict(rows)
        torch.testing.assert_close(logits, model(rows), atol=1e-4, rtol=1e-4)
        right = (logits.argmax(-1) == rows.flip(1)).float().mean()
        print(f"replica {number} has version {version}, and gets {right:.0%} of the digits right")


async def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Reverser()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.8)
    async with await actors.start_pool(processes=2) as pool:
        weights = await pool.spawn(Weights, process="owner")
        replicas = await asyncio.gather(*(pool.spawn(Replica, [weights]) for _ in range(2)))
        for version in range(1, ROUNDS + 1):
            await asyncio.to_thread(train, model, optimizer)  # This loop keeps the pool going.
            state = model.state_dict()
            await asyncio.gather(
                weights.put(version, state), *(each.load(version, state) for each in replicas)
            )
            await examine(replicas, model)
            if version == 2:
                await actors.kill(replicas[1])
                killed_at = time.monotonic()
                await pool.recovered()
                print(
                    f"replica 1 was killed, and is back after {time.monotonic() - killed_at:.1f} s"
                )
                await examine(replicas, model)


if __name__ == "__main__":
    asyncio.run(main())
