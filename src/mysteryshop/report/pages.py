"""A result as one HTML page, which needs no network and has no scripts. The wording is in `templates/`."""

from base64 import b64encode
from collections import Counter
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from mysteryshop.charts.markup import text
from mysteryshop.detectors.probes import SOURCES
from mysteryshop.files import PathLike
from mysteryshop.report import figures, situations
from mysteryshop.report.command import Result, command_for
from mysteryshop.report.destination import now, save
from mysteryshop.research.evaluation.results import Evaluation
from mysteryshop.verdicts.ranks import references_needed
from mysteryshop.verdicts.recipe_check import TRAITS
from mysteryshop.verdicts.results import INCOMPARABLE, Results


def write_report(result: Result, path: PathLike) -> None:
    """Write the result of `audit`, `confirm`, `scan` or `evaluate` to `path`, replacing only an earlier report."""
    save(_render(result, notebook=False), path)


def notebook_view(result: Result) -> str:
    """The same report as a fragment, with its evidence folded away. Its styles reach nothing outside it."""
    return _render(result, notebook=True)


def _render(result: Result, *, notebook: bool) -> str:
    kind = type(result).__name__.lower()
    template = _environment().get_template("verdicts.html" if kind in ("audit", "scan") else f"{kind}.html")
    shown = result if isinstance(result, Evaluation) else _with_distinct_names(result)
    return template.render(result=shown, kind=kind, notebook=notebook, command=command_for(result), written=now())


def _with_distinct_names(result: Results) -> Results:
    """The report sorts models by verdict, and modules in memory are all named after their class."""
    uses = Counter(model.path for model in result.models)
    models = [
        model.model_copy(update={"path": f"{model.path} (model {number})"}) if uses[model.path] > 1 else model
        for number, model in enumerate(result.models, 1)
    ]
    return result.model_copy(update={"models": models})


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("mysteryshop.report"),
        autoescape=True,
        finalize=text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"figures": figures, "situations": situations, "references_needed": references_needed}
    environment.globals |= {"sources": SOURCES, "incomparable": INCOMPARABLE}
    environment.globals["traits"] = {trait.name: trait for trait in TRAITS}
    environment.filters |= {
        "percent": figures.percent,
        "rate": lambda alpha: f"{100 * alpha:g}%",
        "number": lambda value: f"{value:.3g}",
        "data_url": lambda png: f"data:image/png;base64,{b64encode(png).decode()}",
    }
    return environment
