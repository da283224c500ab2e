"""The rules, most important first. docs/findings.md gives each threshold and its reason."""

from collections.abc import Callable, Iterator

from diag.analysis.finding import CannotCheck, Finding
from diag.analysis.rules import failures, growth, memory, shapes, timing
from diag.analysis.study import Study

RULES: dict[str, Callable[[Study], Iterator[Finding]]] = {
    "out-of-memory": failures.out_of_memory,
    "stall": failures.stall,
    "unbounded-queue": growth.unbounded_queue,
    "executor-regrowth": shapes.executor_regrowth,
    "retained-arrays": growth.retained_arrays,
    "shape-churn": shapes.shape_churn,
    "autotune-churn": shapes.autotune_churn,
    "notebook-holds-memory": memory.notebook_holds_memory,
    "activation-heavy": memory.activation_heavy,
    "chatty-sync": timing.chatty_sync,
    "input-bound": timing.input_bound,
    "misattributed-wait": timing.misattributed_wait,
    "unfinished-work": timing.unfinished_work,
    "pool-cached": memory.pool_cached,
}
FATAL = {"out-of-memory", "stall"}
ABOUT_TIME = {
    "autotune-churn",
    "chatty-sync",
    "input-bound",
    "misattributed-wait",
    "unfinished-work",
}


def diagnose(study: Study) -> tuple[list[Finding], dict[str, str]]:
    """The findings, problems first, and why each rule that could not check could not."""
    findings: list[Finding] = []
    unchecked = {}
    for name, rule in RULES.items():
        try:
            findings += rule(study)
        except CannotCheck as reason:
            unchecked[name] = str(reason)
    return sorted(findings, key=lambda finding: finding.severity != "problem"), unchecked
