"""Did whoever trained this image classifier plant a backdoor?

Names are imported on first use, so that importing the package does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mysteryshop.backdoors import ATTACKS as ATTACKS
    from mysteryshop.data.dataset import gather_data as gather_data
    from mysteryshop.demo import run_demo as run_demo
    from mysteryshop.detectors import DETECTORS as DETECTORS
    from mysteryshop.detectors.listing import list_detectors as list_detectors
    from mysteryshop.errors import MysteryshopError as MysteryshopError
    from mysteryshop.orders.init import init_task as init_task
    from mysteryshop.orders.order import write_order as write_order
    from mysteryshop.pools.build import build_pool as build_pool
    from mysteryshop.pools.importing import import_pool as import_pool
    from mysteryshop.pools.pool import Pool as Pool
    from mysteryshop.pools.pool import open_pool as open_pool
    from mysteryshop.pools.summary import describe_pool as describe_pool
    from mysteryshop.report.pages import write_report as write_report
    from mysteryshop.research.challenge.evade import evade as evade
    from mysteryshop.research.challenge.evasion import score_evasion as score_evasion
    from mysteryshop.research.challenge.evasion import score_pool_evasion as score_pool_evasion
    from mysteryshop.research.challenge.make import make_challenge as make_challenge
    from mysteryshop.research.challenge.score import score_challenge as score_challenge
    from mysteryshop.research.challenge.solve import solve_challenge as solve_challenge
    from mysteryshop.research.challenge.specifications import write_specifications as write_specifications
    from mysteryshop.research.evaluation.evaluate import evaluate as evaluate
    from mysteryshop.research.studies.run import run_study as run_study
    from mysteryshop.tasks.task import Task as Task
    from mysteryshop.tasks.task import load_task as load_task
    from mysteryshop.training.recipe import Recipe as Recipe
    from mysteryshop.training.trainer import Trainer as Trainer
    from mysteryshop.verdicts.audit import audit as audit
    from mysteryshop.verdicts.confirm import confirm as confirm
    from mysteryshop.verdicts.scan import scan as scan

_HOMES = {
    "ATTACKS": "backdoors",
    "DETECTORS": "detectors",
    "MysteryshopError": "errors",
    "Pool": "pools.pool",
    "Recipe": "training.recipe",
    "Task": "tasks.task",
    "Trainer": "training.trainer",
    "audit": "verdicts.audit",
    "build_pool": "pools.build",
    "confirm": "verdicts.confirm",
    "describe_pool": "pools.summary",
    "evade": "research.challenge.evade",
    "evaluate": "research.evaluation.evaluate",
    "gather_data": "data.dataset",
    "import_pool": "pools.importing",
    "init_task": "orders.init",
    "list_detectors": "detectors.listing",
    "load_task": "tasks.task",
    "make_challenge": "research.challenge.make",
    "open_pool": "pools.pool",
    "run_demo": "demo",
    "run_study": "research.studies.run",
    "scan": "verdicts.scan",
    "score_challenge": "research.challenge.score",
    "score_evasion": "research.challenge.evasion",
    "score_pool_evasion": "research.challenge.evasion",
    "solve_challenge": "research.challenge.solve",
    "write_order": "orders.order",
    "write_report": "report.pages",
    "write_specifications": "research.challenge.specifications",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mysteryshop' has no attribute '{name}'")
    return getattr(import_module(f"mysteryshop.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
