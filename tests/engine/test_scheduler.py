"""Drives the scheduler with random commands, over a toy model whose cache is checked by use."""

import math
import random
from collections import Counter, deque

import attrs
import pytest

from callboard import InvalidRequest, SinkWindow
from callboard_runtime.scheduling.drafts import NgramDrafter
from callboard_runtime.scheduling.jobs import Job, State
from callboard_runtime.scheduling.plan import PAGE_SIZE, Sampled, Sampling, TickResult, pages_for
from callboard_runtime.scheduling.reports import AbortCode, Advanced, Failed, Scored
from callboard_runtime.scheduling.scheduler import Limits, Scheduler

STOP = 0


def visible(window, position):
    return window.kept(position + 1) if window else range(position + 1)


def toy_state(namespace, token, seen):
    """Like a key in a second layer, it depends on all that its token could see."""
    return hash((namespace, token, *seen))


def toy_draw(state, token, seed):
    """Mostly a cycle, so that drafts are often right."""
    return token % 5 + 1 if hash((state, seed)) % 4 else hash((seed, state)) % 23


def run_alone(job, seed):
    tokens, states = list(job.prompt), []
    while True:
        position = len(states)
        seen = [states[p] for p in visible(job.window, position) if p < position]
        states.append(toy_state(job.namespace, tokens[position], seen))
        if len(states) == len(tokens):
            output = tokens[len(job.prompt) :]
            if len(output) == job.max_tokens or output[-1:] == [STOP]:
                return output, states
            tokens.append(toy_draw(states[-1], tokens[-1], seed))


class ToyRunner:
    def __init__(self):
        self.pages, self.previous = {}, []

    def run(self, plan):
        for source, destination in plan.copies:
            self.pages[destination] = dict(self.pages.get(source, {}))
        sampled = Sampled([], [])
        for segment in plan.segments:
            job, rows = segment.sequence.job, {}
            for position, token in enumerate(segment.tokens, segment.start):
                token = token if token >= 0 else self.previous[~token]
                earlier = (p for p in visible(job.window, position) if p < position)
                seen = [self.page(segment, p)[p % PAGE_SIZE] for p in earlier]
                rows[position] = toy_state(job.namespace, token, seen), token
                self.page(segment, position)[position % PAGE_SIZE] = rows[position][0]
            for _, position, target in segment.each_output():
                drawn = toy_draw(*rows[position], segment.sequence.sampling.seed)
                sampled.tokens.append(drawn if target < 0 else target)
                sampled.logprobs.append(-float(rows[position][0] % 1000))
        self.previous = sampled.tokens
        return TickResult(sampled)

    def page(self, segment, position):
        number, window = position // PAGE_SIZE, segment.sequence.job.window
        if window and number >= pages_for(window.sinks):
            number -= segment.skipped
            assert number >= pages_for(window.sinks)
        return self.pages.setdefault(segment.pages[number], {})


def audit(scheduler):
    """Every reference has an owner, and free, evictable and held pages add up to the pool."""
    cache, roster = scheduler.cache, scheduler.roster
    tables = [sequence.table for job in roster.jobs for sequence in job.sequences]
    owned = Counter(p for t in tables + [s.table for s in cache.snapshots] for p in t.pages)
    assert owned == cache.device.references | cache.host.references
    for pool in cache.device, cache.host:
        assert pool.free + pool.evictable + len(pool.references) == pool.size
    assert len(roster.running) <= scheduler.limits.max_running


def random_job(rng, prefixes, earlier):
    prompt = rng.choice(prefixes)[: rng.randint(0, 70)]
    prompt += [rng.randint(1, 22) for _ in range(rng.randint(1, 20))]
    job = Job(
        prompt,
        max_tokens=rng.choice([0, 1, 5, 20, 70]),
        stop_tokens=frozenset({STOP}),
        priority=rng.choice([0, 0, -1, 3]),
        namespace=rng.choice([b"", b"", b"salt"]),
        window=rng.choice([None, None, None, SinkWindow(4, 24), SinkWindow(17, 40)]),
    )
    choices = rng.choice([1, 1, 1, 2, 4])
    if choices == 1 and rng.random() < 0.4:
        job.bases = []
        if bases := [old for old in earlier if old.kept]:
            base = rng.choice(bases)
            tokens = base.kept[-1].tokens
            job.prompt = tokens[: len(tokens) - rng.choice([0, 0, 3])][:110] + prompt[-3:]
            job.bases, job.window, job.namespace = base.kept, base.window, base.namespace
    if len(job.prompt) > 1 and rng.random() < 0.2:
        job.score_from = rng.randrange(len(job.prompt) - 1)
    job.may_draft = choices == 1
    for _ in range(choices):
        job.add_choice(Sampling(seed=rng.randrange(3)))
    return job


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        limits = Limits(
            pages=rng.choice([9, 16, 30]),
            host_pages=rng.choice([0, 0, 6, 40]),
            max_running=rng.choice([1, 3, 8]),
            max_batch_tokens=rng.choice([1, 3, 16, 50, 400]),
            prefix_cache=rng.random() < 0.8,
        )
        self.scheduler = Scheduler(limits, NgramDrafter(free_rows=24))
        self.runner, self.flights = ToyRunner(), deque()
        self.prefixes = [[rng.randint(1, 22) for _ in range(70)] for _ in range(2)]
        self.seeds, self.scored_from, self.outputs, self.scores = {}, {}, {}, {}
        self.ended, self.excused, self.rounds = Counter(), set(), {}
        self.seen = Counter()

    def command(self):
        rng, scheduler = self.rng, self.scheduler
        live, roll = list(scheduler.roster.jobs), rng.random()
        if roll < 0.12:
            job = random_job(rng, self.prefixes, list(self.seeds))
            self.seeds[job] = [sequence.sampling.seed for sequence in job.sequences]
            self.outputs[job], self.scores[job] = [[] for _ in job.sequences], []
            self.scored_from[job] = job.score_from
            scheduler.add(job)
        elif roll < 0.123:
            self.flights.clear()
            self.runner = ToyRunner()
            scheduler.restart()
        elif live and roll < 0.3:
            job = rng.choice(live)
            if roll < 0.145:
                index = rng.choice([None, rng.choice(job.sequences).index])
                self.excused |= {(job, s.index) for s in job.sequences if index in (None, s.index)}
                scheduler.withdraw(job, index)
            elif roll < 0.2:
                scheduler.hold(job)
            else:
                scheduler.resume(job)

    def tick(self):
        flights, scheduler = self.flights, self.scheduler
        may_plan = not flights or (len(flights) == 1 and flights[0].predictable)
        if may_plan and (plan := scheduler.schedule()):
            assert plan.rows == sum(len(segment.tokens) for segment in plan.segments)
            assert plan.rows <= scheduler.limits.max_batch_tokens
            flights.append(plan)
            self.seen["copies"] += len(plan.copies)
        elif flights:
            plan = flights.popleft()
            scheduler.accept(plan, self.runner.run(plan))
        else:
            self.read_reports()
            assert all(job.state is State.HELD for job in scheduler.roster.jobs), "stuck"
        self.read_reports()
        audit(scheduler)

    def read_reports(self):
        for report in self.scheduler.take_reports():
            job = report.job
            self.seen[type(report).__name__] += 1
            if isinstance(report, Advanced):
                assert not self.ended[job, report.index]
                output = self.outputs[job][report.index]
                assert self.rounds.get(job, (-1, 0)) < (len(output), report.index)
                self.rounds[job] = len(output), report.index
                output += report.tokens
                self.ended[job, report.index] += report.ending is not None
                self.seen["accepted"] += max(0, len(report.tokens) - 1)
            elif isinstance(report, Scored):
                self.scores[job] += report.logprobs
            elif isinstance(report, Failed):
                longest = [len(job.prompt) + job.max_tokens] * len(self.seeds[job])
                assert report.code is AbortCode.CAPACITY
                assert job.pages_to_reach(longest) > self.scheduler.limits.pages
                self.excused |= {(job, index) for index in range(len(longest))}

    def run(self):
        for _ in range(250):
            self.command()
            audit(self.scheduler)
            self.tick()
        for job in list(self.scheduler.roster.jobs):
            self.scheduler.resume(job)
        for _ in range(50_000):
            if not self.scheduler.roster.jobs:
                break
            self.tick()
        assert not self.scheduler.roster.jobs
        for job in self.seeds:
            self.check(job)
            self.scheduler.cache.forget(job.kept)
        assert not self.scheduler.cache.device.references
        assert not self.scheduler.cache.host.references
        return self.seen

    def check(self, job):
        for index, seed in enumerate(self.seeds[job]):
            expected, states = run_alone(job, seed)
            output = self.outputs[job][index]
            assert output == expected[: len(output)]
            if (job, index) not in self.excused:
                assert (output, self.ended[job, index]) == (expected, 1)
                if (first := self.scored_from[job]) is not None:
                    wanted = states[first : len(job.prompt) - 1]
                    assert self.scores[job] == [-float(state % 1000) for state in wanted]


def test_random_commands_keep_outputs_and_pages_right():
    seen = Counter()
    for seed in range(80):
        try:
            seen += Simulation(seed).run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(seen[kind] for kind in ("Retracted", "Scored", "Failed", "accepted", "copies")) > 20


def drain(scheduler, runner=None):
    runner, plans = runner or ToyRunner(), []
    while plan := scheduler.schedule():
        plans.append(attrs.evolve(plan, segments=plan.segments[:]))
        scheduler.accept(plan, runner.run(plan))
    return plans


def add_job(scheduler, prompt, max_tokens, **fields):
    job = Job(prompt, max_tokens, **fields)
    job.add_choice(Sampling())
    scheduler.add(job)
    return job


@pytest.mark.parametrize("budget", [5, 64, 1000])
def test_jobs_that_arrive_together_compute_their_prefix_once(budget):
    scheduler = Scheduler(Limits(200, 0, 16, budget))
    for index in range(10):
        add_job(scheduler, [*range(1, 161), 200 + index], 1)
    assert sum(plan.rows for plan in drain(scheduler)) == 160 + 10


def test_decoding_goes_before_a_long_prompt():
    scheduler, runner = Scheduler(Limits(200, 0, 16, 32)), ToyRunner()
    short = add_job(scheduler, [1], 10)
    plan = scheduler.schedule()
    scheduler.accept(plan, runner.run(plan))
    add_job(scheduler, list(range(1, 200)), 1, priority=5)
    first_six = drain(scheduler, runner)[:6]
    assert [plan.segments[0].sequence.job for plan in first_six] == [short] * 6
    assert [plan.rows for plan in first_six] == [32] * 6


def test_a_tight_cache_does_not_thrash():
    scheduler = Scheduler(Limits(24, 0, 16, 256, prefix_cache=False))
    for index in range(16):
        add_job(scheduler, [index + 1] * 32, 96)
    computed = sum(plan.rows for plan in drain(scheduler))
    assert 0 < scheduler.roster.retractions <= 16
    assert computed < 1.6 * 16 * 128


def test_a_low_priority_job_is_not_starved():
    scheduler, runner = Scheduler(Limits(64, 0, 1, 64)), ToyRunner()
    low, ticks = add_job(scheduler, [1], 1, priority=-2), 0
    while not low.started:
        add_job(scheduler, [2], 1)
        plan = scheduler.schedule()
        scheduler.accept(plan, runner.run(plan))
        ticks += 1
    assert 100 < ticks < 300


def test_pages_of_a_non_finite_prompt_are_not_indexed():
    scheduler, runner = Scheduler(Limits(64, 0, 1, 32)), ToyRunner()
    add_job(scheduler, list(range(1, 101)), 5)
    ticks = 0
    while plan := scheduler.schedule():
        result = runner.run(plan)
        if ticks == 1:
            result.sampled.logprobs[0] = math.nan
        scheduler.accept(plan, result)
        ticks += 1
    assert ticks == 4
    assert scheduler.take_reports()[-1].code is AbortCode.NUMERICAL
    assert scheduler.cache.device.evictable == 2  # Only the first chunk's.


def test_a_window_reports_what_it_keeps_and_evicts():
    window = SinkWindow(sinks=2, budget=5)
    assert (window.kept(1), window.kept(5)) == ([0], [0, 1, 2, 3, 4])
    assert (window.kept(9), list(window.evicted(9))) == ([0, 1, 6, 7, 8], [2, 3, 4, 5])
    with pytest.raises(InvalidRequest, match="budget"):
        SinkWindow(sinks=4, budget=4)
