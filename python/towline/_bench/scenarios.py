"""What `towline bench` can measure."""

from dataclasses import dataclass

from towline._bench import calls, collectives, messages, regions, weights
from towline._bench.trial import KIB, MIB, Trial


@dataclass(frozen=True)
class Scenario:
    summary: str
    sizes: tuple[int, ...]
    trial: type[Trial]


SCENARIOS = {
    "pingpong": Scenario("a message there, then one back", (8, KIB, 64 * KIB), messages.Pingpong),
    "small-messages": Scenario(
        f"up to {messages.WINDOW} messages in flight", (8, KIB, 16 * KIB), messages.Windows
    ),
    "large-array": Scenario("one array at a time", (MIB, 16 * MIB, 64 * MIB), messages.Arrays),
    "duplex": Scenario("an array each way at once", (MIB, 16 * MIB), messages.Duplex),
    "kv-read": Scenario("SIZE read as scattered blocks of 16 KiB", (64 * MIB,), regions.Read),
    "kv-write": Scenario("the same, written", (64 * MIB,), regions.Write),
    "weights": Scenario("SIZE in 64 tensors, published and pulled", (64 * MIB,), weights.Sync),
    "allreduce": Scenario("a sum of two ranks' bytes", (8, MIB), collectives.Allreduce),
    "broadcast": Scenario("from each of two ranks in turn", (MIB,), collectives.Broadcast),
    "all-to-all": Scenario("SIZE for each of two ranks", (MIB,), collectives.AllToAll),
    "call": Scenario("a request, and as long a reply", (8, MIB), calls.Call),
    "actor": Scenario("the same, with an array and an actor", (8, MIB), calls.ActorCall),
}
