"""Runs a network without the actors."""

from callboard_runtime.engine.engine import Engine
from callboard_runtime.engine.runner import RunnerSettings
from callboard_runtime.scheduling.jobs import Job
from callboard_runtime.scheduling.plan import Sampling
from callboard_runtime.scheduling.reports import Scored
from callboard_runtime.scheduling.scheduler import Limits, Scheduler
from tests.support import oracle_logprobs


def score(network, tokens, rows=64, threads=None):
    """The logprob of each token after the first."""
    limits = Limits(64, 0, 4, rows)
    scheduler, job = Scheduler(limits), Job(tokens, 0, score_from=0)
    engine = Engine(lambda: network.open_runner(RunnerSettings(limits, threads)))
    job.add_choice(Sampling())
    scheduler.add(job)
    while plan := scheduler.schedule():
        engine.launch(plan)
        scheduler.accept(plan, engine.collect())
    engine.close()
    reports = [report for report in scheduler.take_reports() if isinstance(report, Scored)]
    return [logprob for report in reports for logprob in report.logprobs]


def score_model(model, tokens):
    return score(model._network, tokens)


def oracle_scores(oracle, tokens):
    return oracle_logprobs(oracle, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()
