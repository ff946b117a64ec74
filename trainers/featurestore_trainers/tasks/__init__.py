"""What can be predicted, by name. Each task has its own targets, loss, scores, metrics and plots."""

from featurestore import UsageError

from .base import Task
from .classification import Classification
from .survival import Survival

__all__ = ["TASKS", "Classification", "Survival", "Task", "task_class", "task_with_metric"]

TASKS: dict[str, type[Task]] = {"classification": Classification, "survival": Survival}


def task_class(name: str) -> type[Task]:
    if name not in TASKS:
        raise UsageError(f"No task is called {name!r}. There are: {', '.join(TASKS)}.")
    return TASKS[name]


def task_with_metric(metric: str) -> type[Task]:
    return next(task for task in TASKS.values() if task.metric == metric)
