"""Testing deliveries against a pool of references."""

import torch

from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Detector
from mysteryshop.detectors.learner import Learner
from mysteryshop.detectors.methods.class_evidence import ClassEvidence, points_to_trigger
from mysteryshop.errors import ModelError, PoolError
from mysteryshop.hardware import Device, choose_device
from mysteryshop.pools.pool import Pool, PoolLike, check_alpha, open_pool
from mysteryshop.progress import track
from mysteryshop.tasks.task import TaskLike
from mysteryshop.verdicts.examiner import FEWEST_REFERENCES, Examiner, Judgement
from mysteryshop.verdicts.exhibits import find_exhibits
from mysteryshop.verdicts.growth import Grower, pool_to_grow
from mysteryshop.verdicts.power import measure_power, with_power
from mysteryshop.verdicts.provider import judge_provider
from mysteryshop.verdicts.ranks import references_needed
from mysteryshop.verdicts.results import Audit, Growth, Inputs, MethodUsed, ModelResult, PoolUsed, ProviderResult, Rule
from mysteryshop.verdicts.suspects import Deliveries, Suspect, as_list, failure, name_of, read_suspect


def audit(
    models: Deliveries,
    pool: PoolLike,
    *,
    detector: str | Detector | None = None,
    alpha: float | None = None,
    rule: Rule = "rank",
    same_provider: bool = False,
    grow: bool = False,
    workers: int | None = None,
    weights: str | None = None,
    task: TaskLike | None = None,
    device: Device = None,
) -> Audit:
    """Judge each model, a path or an `nn.Module`. One that cannot be read gets the verdict `error`.

    `detector` and `alpha` default to the pool's own; anything else makes the result exploratory. `weights` chooses
    among several sets of weights in a file. With `grow`, references are trained, `workers` at a time, only until each
    verdict is settled, and `task` starts the pool if there is none.
    """
    deliveries, device = as_list(models), choose_device(device)
    if workers is not None and (workers < 1 or not grow):
        raise PoolError("--workers is a count of at least 1, and goes with --grow.")
    pool = pool_to_grow(pool, task, detector, alpha, rule, same_provider) if grow else open_pool(pool, task)
    committed = DETECTORS.make(pool.manifest.detector)
    detector = DETECTORS.make(detector or committed)
    alpha = pool.manifest.alpha if alpha is None else alpha
    if grow:
        examiner = Examiner(pool, detector, alpha, rule, device)
    else:
        examiner = _prepared(pool, detector, alpha, rule, device, len(deliveries) if same_provider else 1)
    grower = Grower(examiner, workers) if grow else None

    results, judged = [], []
    for delivery in deliveries if grower else track(deliveries, "Auditing", len(deliveries)):  # growth has its own bars
        try:
            suspect = read_suspect(delivery, pool.task, device, pool.cache, weights)
            judgement = (grower or examiner).judge(suspect.subject)
            results.append(_describe(name_of(delivery), suspect, judgement, examiner))
            if same_provider:
                judged.append((name_of(delivery), suspect.subject, judgement))
        except ModelError as error:
            results.append(failure(delivery, error))

    provider = None
    if same_provider:
        unread = ProviderResult(verdict="error", reasons=["Not every delivery could be examined."])
        provider = judge_provider(examiner, judged) if len(judged) == len(deliveries) else unread
    exploratory = (detector, alpha, rule) != (committed, pool.manifest.alpha, "rank")
    growth, examiner = (grower.record(), grower.within_reach()) if grower else (None, examiner)
    power = measure_power(examiner, sequential=grow) if any(result.verdict != "error" for result in results) else []
    references = growth.used if growth else len(examiner.references)
    return Audit(
        models=[with_power(result, power, examiner) for result in results],
        detector=MethodUsed.of(detector),
        classes=pool.task.classes,
        inputs=Inputs.of(pool.task, weights, device),
        pool=PoolUsed(path=name_of(pool.path), fingerprint=pool.fingerprint, references=references),
        alpha=alpha,
        rule=rule,
        threshold=examiner.threshold() if rule == "youden" else None,
        exploratory=exploratory,
        power=power,
        backdoors_fitted_on=sum(member.backdoored for member in examiner.roles.examples),
        left_out=_left_out(examiner),
        provider=provider and with_power(provider, power, examiner),
        growth=growth,
        notes=_notes(results, provider, examiner, exploratory, growth),
    )


def _prepared(
    pool: Pool, detector: Detector, alpha: float, rule: Rule, device: torch.device, deliveries: int
) -> Examiner:
    _check_supported(pool, detector, alpha, rule, deliveries)
    pool.task.training()  # the recipe check needs it, and would say so only after all the measuring
    examiner = Examiner(pool, detector, alpha, rule, device)
    _check_families(examiner, deliveries)
    examiner.prepare()
    return examiner


def _needed(alpha: float, rule: Rule, deliveries: int) -> int:
    return max(FEWEST_REFERENCES, references_needed(alpha, deliveries) if rule == "rank" else 0)


def _check_supported(pool: Pool, detector: Detector, alpha: float, rule: Rule, deliveries: int) -> None:
    check_alpha(alpha)
    if rule not in ("rank", "youden"):
        raise PoolError(f"The rule is 'rank' or 'youden', not '{rule}'.")
    needed = _needed(alpha, rule, deliveries)
    if isinstance(detector, Learner):
        fewest, clean = detector.fewest_examples, len(pool.references)
        backdoored = sum(member.backdoored for member in pool.members)
        if clean < needed + fewest or backdoored < fewest:
            raise PoolError(
                f"At α = {alpha:g}, '{detector.name}' needs {needed + fewest} clean members ({needed} to rank among "
                f"and {fewest} to learn from) and {fewest} backdoored ones; this pool has {clean} and {backdoored}. "
                f"Grow it with `pool build --clean {max(clean, needed + fewest)} --backdoored "
                f"{max(backdoored, fewest)}`. That is the least: it learns better from many more."
            )
    if len(pool.references) < needed:
        raise PoolError(
            f"A verdict at α = {alpha:g} needs {needed} clean references, and this pool has {len(pool.references)}. "
            f"Grow it with `pool build --clean {needed}`"
            + (", or only as far as needed with `audit --grow`." if rule == "rank" and deliveries == 1 else ".")
        )


def _check_families(examiner: Examiner, deliveries: int) -> None:
    needed, ranked = _needed(examiner.alpha, examiner.rule, deliveries), len(examiner.references)
    if ranked < needed:
        raise PoolError(
            f"A verdict at α = {examiner.alpha:g} needs {needed} clean references, and only {ranked} are unrelated to "
            f"the members that '{examiner.detector.name}' learns from. "
            f"Grow the pool with `pool build --clean {len(examiner.pool.references) + needed - ranked}`."
        )


def _describe(name: str, suspect: Suspect, judgement: Judgement, examiner: Examiner) -> ModelResult:
    subject, evidence, reasons = suspect.subject, judgement.evidence, list(judgement.reasons)
    target = evidence.target_class
    target_name = None if target is None else examiner.context.task.classes[target]
    exhibits = []
    if judgement.verdict == "flagged" and target is not None:
        reasons.insert(1, f"The evidence is strongest for class {target} ({target_name}).")
        trigger = bool(evidence.trigger_box) or points_to_trigger(evidence.shares)
        exhibits = find_exhibits(subject, examiner.references_for(subject), target, examiner.context, trigger=trigger)
        if trigger:
            where = f" in the box {list(evidence.trigger_box)}" if evidence.trigger_box else ""
            reasons.insert(2, f"It points to a trigger{where}. `scan --pictures DIR` tries to recover and draw it.")
    if member := next((member for member in examiner.pool.members if member.digest == subject.digest), None):
        reasons.append(f"It is the pool's own member {member.name}, and was not compared with itself.")
    if suspect.precision != "float32":
        reasons.append(f"Its weights came in {suspect.precision} precision.")
    return ModelResult(
        path=name,
        verdict=judgement.verdict,
        p_value=judgement.p_value,
        score=evidence.score,
        target_class=target,
        target_name=target_name,
        trigger_box=evidence.trigger_box,
        reasons=reasons,
        sha256=suspect.sha256,
        precision=suspect.precision,
        weights=suspect.location,
        member=member.name if member else None,
        misfit=judgement.misfit,
        stopped_early=judgement.stopped_early,
        reference_scores=sorted(judgement.reference_scores),
        class_scores=None if evidence.class_scores is None else list(evidence.class_scores),
        shares=evidence.shares,
        checks=judgement.recipe.checks,
        exhibits=exhibits,
    )


def _left_out(examiner: Examiner) -> str | None:
    return examiner.detector.left_out(examiner.context) if isinstance(examiner.detector, ClassEvidence) else None


def _notes(
    results: list[ModelResult],
    provider: ProviderResult | None,
    examiner: Examiner,
    exploratory: bool,
    growth: Growth | None,
) -> list[str]:
    notes, alpha, rule = [], examiner.alpha, examiner.rule
    if exploratory:
        notes.append("Exploratory: this is not the test that the pool's fingerprint commits to.")
    if (left_out := _left_out(examiner)) and any(result.verdict == "no-evidence" for result in results):
        notes.append(left_out)
    if examples := examiner.roles.examples:
        backdoored = sum(member.backdoored for member in examples)
        notes.append(
            f"The detector was fitted on {backdoored} backdoored and {len(examples) - backdoored} other members. "
            f"None of them is among the {len(examiner.references)} references."
        )
    if growth:
        notes.append(
            f"Sequential test: {growth.used} references were used, and {growth.trained} were trained for this audit. "
            f"Flagging takes {growth.full}."
            + f" The grown pool's fingerprint is {growth.fingerprint}."
            * bool(growth.trained)
        )
    elif rule == "rank" and len(examiner.references) < references_needed(alpha):
        notes.append(
            f"At α = {alpha:g}, {len(examiner.references)} references can flag the provider but no single model. "
            "One that outranks them all is inconclusive."
        )
    if provider and provider.verdict == "flagged":
        notes.append(
            f"An honest provider who follows the recipe is flagged with probability at most {alpha:g}, on average over "
            "pools."
        )
    if rule == "youden":
        notes.append("Youden's threshold promises no false-alarm rate.")
    elif any(result.verdict == "flagged" for result in results):
        notes.append(
            f"An honest model that follows the recipe is flagged with probability at most {alpha:g}. That is an "
            "average over pools: an unlucky small pool errs more."
        )
        if len(results) > 1:
            notes.append(
                f"The rate holds per model: {len(results)} honest ones would give about {alpha * len(results):.2g} "
                "false alarms."
            )
    return notes
