"""The scheduler's simulation, over a toy model whose recurrent state is checked by use."""

from collections import Counter

import attrs

from callboard_runtime.scheduling.drafts import NgramDrafter
from callboard_runtime.scheduling.scheduler import Scheduler
from tests.engine.test_scheduler import Simulation, ToyRunner


class StateChecker:
    """A toy state is the tokens that it has taken in."""

    def __init__(self, seen):
        self.pages, self.slots, self.seen = ToyRunner(), {}, seen

    def run(self, plan):
        for source, destination in plan.state_copies:
            self.slots[destination] = self.slots.get(source)
        written = [slot for s in plan.segments for _, slot in [(0, s.state.slot), *s.state.saves]]
        assert len(written) == len(set(written))
        for segment in plan.segments:
            use, job = segment.state, segment.sequence.job
            state = self.slots[use.slot] if segment.start else [job.namespace]
            known = [job.namespace, *segment.sequence.tokens][: segment.start + 1]
            assert (len(state), state[: len(known)]) == (segment.start + 1, known)
            tokens = [t if t >= 0 else self.pages.previous[~t] for t in segment.tokens]
            for rows, slot in [(use.rows, use.slot), *use.saves]:
                self.slots[slot] = state + tokens[:rows]
            self.seen["saves"] += len(use.saves)
            self.seen["hits"] += 0 < segment.start == job.cached_tokens
        return self.pages.run(plan)


class StatefulSimulation(Simulation):
    def __init__(self, seed):
        super().__init__(seed)
        states, host_states = self.rng.choice([4, 4, 6, 20]), self.rng.choice([0, 2, 9])
        limits = attrs.evolve(self.scheduler.limits, states=states, host_states=host_states)
        self.scheduler = Scheduler(limits, NgramDrafter(free_rows=24))

    def command(self):
        super().command()
        for job in self.scheduler.roster.jobs:
            job.window = None
        if isinstance(self.runner, ToyRunner):
            self.runner = StateChecker(self.seen)

    def tick(self):
        super().tick()
        cache, jobs = self.scheduler.cache, self.scheduler.roster.jobs
        memories = [sequence.memory for job in jobs for sequence in job.sequences]
        owned = Counter(snapshot.slot for snapshot in cache.snapshots)
        owned += Counter(s for m in memories for s in (m.slot, *m.checkpoints.values()))
        del owned[None]
        assert owned == cache.slots.references | cache.host_slots.references


def test_random_commands_keep_every_state_and_slot_right():
    seen = Counter()
    for seed in range(60):
        try:
            simulation = StatefulSimulation(seed)
            seen += simulation.run()
            assert not simulation.scheduler.cache.slots.references
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(seen[kind] for kind in ("Retracted", "accepted", "saves", "hits")) > 20, seen
