"""Chains of numbers for the solvers' tests, and a search that tries every schedule."""

import random

from ckptsolve import Action, Chain, Recording, Schedule, Stage, Step

MIB = 2**20


def random_chain(seed, count, *, ways=1, largest=9):
    """Nothing about it is regular: sizes and times may be zero, backgrounds rise and fall."""
    rng = random.Random(seed)

    def size():
        return rng.randint(0, largest)

    stages = []
    for _ in range(count):
        output = size() // 2
        recordings = tuple(
            Recording(output + size(), size(), size(), rng.randint(0, 9))
            for _ in range(rng.randint(1, ways))
        )
        stages.append(Stage(rng.randint(0, 9), output, size(), recordings, size(), size()))
    return Chain(tuple(stages), size())


def transformer_chain(count, *, seed=0, ways=2):
    """Attention and feed-forward stages in turn, with growing gradients and a little noise."""
    rng = random.Random(seed)
    output, gradients = 8 * MIB, MIB // 4
    stages = []
    for i in range(count):
        seconds = (0.012 if i % 2 else 0.008) * rng.uniform(0.9, 1.1)
        kept = output * (10 if i % 2 else 7) + rng.randrange(100_000)
        scratch = 3 * output + gradients
        recordings = (
            Recording(kept, output, scratch, 2 * seconds),
            Recording(kept * 6 // 10, kept // 2, scratch + kept // 3, 2.15 * seconds),
        )
        background = output + (count - 1 - i) * gradients
        stages.append(Stage(seconds, output, kept // 2, recordings[:ways], 0, background))
    return Chain(tuple(stages), output)


def parse(text):
    """A schedule from words such as "pin 0, record 1/1"."""
    steps = []
    for part in text.split(","):
        action, place = part.split()
        steps.append(Step(Action(action), *map(int, place.split("/"))))
    return Schedule(tuple(steps))


def forwards(schedule):
    return sum(step.action.is_forward for step in schedule)


def every_schedule(chain):
    """Each schedule that always goes on from its latest value and keeps a value until its backward.

    It tries the moves one by one, and knows nothing of rotor's recurrence.
    """

    def extend(steps, held, due):
        if due < 0:
            yield Schedule(steps)
            return
        top = held[-1].stage if held else -1
        if top == due:
            rest = held[:-1]
            if rest and rest[-1].action is not Action.RECORD:
                rest = rest[:-1]
            yield from extend((*steps, Step(Action.BACKWARD, due)), rest, due - 1)
            return
        stage = top + 1
        moves = [Step(Action.RECORD, stage, r) for r in range(len(chain.stages[stage].recordings))]
        if stage < due:
            moves.append(Step(Action.PIN, stage))
            if steps and steps[-1].action in (Action.PIN, Action.PASS):
                moves.append(Step(Action.PASS, stage))
        for move in moves:
            stays = held[:-1] if move.action is Action.PASS else held
            yield from extend((*steps, move), (*stays, move), due)

    return extend((), (), len(chain) - 1)


def front(points):
    """The (bytes, seconds) points that no other beats, by rising bytes."""
    best = []
    for size, seconds in sorted(points):
        if not best or seconds < best[-1][1]:
            best.append((size, seconds))
    return best
