"""Testing deliveries against a pool of references."""

from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Detector
from mysteryshop.detectors.examples import subjects_of
from mysteryshop.errors import ModelError, PoolError
from mysteryshop.hardware import Device
from mysteryshop.pools.integrity import check_pool
from mysteryshop.pools.pool import Pool, PoolLike, check_alpha, open_pool
from mysteryshop.progress import track
from mysteryshop.runtime.placement import local_workers
from mysteryshop.runtime.subject import Subject
from mysteryshop.tasks.task import TaskLike
from mysteryshop.verdicts.coverage import KINSHIP, LAYERS, ROUNDING, coverage_for
from mysteryshop.verdicts.deliveries import Deliveries, Origin, access_to, as_list, error_result, name_of, read_delivery
from mysteryshop.verdicts.exhibits import find_exhibits
from mysteryshop.verdicts.growth import Grower, pool_to_grow
from mysteryshop.verdicts.power import measure_power, with_power
from mysteryshop.verdicts.provider import judge_provider
from mysteryshop.verdicts.rank_test import Judgement, RankTest
from mysteryshop.verdicts.ranks import FEWEST_REFERENCES, references_needed
from mysteryshop.verdicts.results import (
    Audit,
    DetectorUsed,
    Growth,
    Inputs,
    ModelResult,
    PoolUsed,
    ProviderResult,
    Rule,
)
from mysteryshop.verdicts.scorer import Scorer, bind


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
    """Judge each model: the path of weights or of an ONNX file, an `nn.Module`, or a function from images to scores.

    One that cannot be read gets the verdict `error`. `detector` and `alpha` default to the pool's own; anything else
    makes the result exploratory. `weights` chooses among several sets of weights in a file. With `grow`, references are
    trained only until each verdict is settled, and `task` starts the pool if there is none. `workers` processes train
    and measure them.
    """
    deliveries, crew = as_list(models), local_workers(workers, device)
    pool = pool_to_grow(pool, task, detector, alpha, rule, same_provider) if grow else open_pool(pool, task)
    alpha = pool.manifest.alpha if alpha is None else alpha
    chosen = DETECTORS.make(detector or pool.manifest.detector)
    coverage = coverage_for(access_to(*deliveries), chosen, LAYERS, ROUNDING, *[KINSHIP] * same_provider)
    _check_settings(alpha, rule)
    exploratory = _why_exploratory(pool, coverage.detector, alpha, rule)
    check_pool(pool, crew.device)
    pool.task.training()  # the recipe check needs it, and would say so only after all the measuring
    # The rank rule's number under either rule, so that the choice of rule does not change what a detector learns from.
    test = RankTest(bind(coverage.detector, pool, _needed(alpha, "rank"), crew), alpha, rule, coverage.steps)
    if not grow:
        check_size(test.scorer, alpha, rule, len(deliveries) if same_provider else 1)
    grower = Grower(test, workers) if grow else None

    results, judged, ranked = [], [], set[str]()
    for delivery in track(deliveries, "Auditing", len(deliveries)):
        try:
            subject, origin = read_delivery(
                delivery, pool.task, crew.device, test.scorer.cache, weights, coverage.access
            )
            judgement = (grower or test).judge(subject)
            results.append(_describe(subject, origin, judgement, grower.test if grower else test))
            ranked.update(reference.name for reference in judgement.comparison.references)
            if same_provider:
                judged.append((origin["path"], subject, judgement))
        except ModelError as error:
            results.append(error_result(delivery, error))

    provider = None
    if same_provider:
        unread = ProviderResult(verdict="error", reasons=["Not every delivery could be examined."])
        provider = judge_provider(test, judged) if len(judged) == len(deliveries) else unread
    growth, test = (grower.record(), grower.as_far_as_used()) if grower else (None, test)
    power = measure_power(test, sequential=grow) if any(result.verdict != "error" for result in results) else []
    left_out = " ".join(filter(None, [coverage.left_out, coverage.detector.left_out(test.scorer.context)])) or None
    set_aside = [reason for name, reason in test.scorer.pool.set_aside.items() if name not in ranked]
    return Audit(
        models=[with_power(result, power, test.scorer) for result in results],
        detector=DetectorUsed.of(coverage.detector),
        classes=pool.task.classes,
        inputs=Inputs.of(pool.task, weights, crew.device),
        pool=PoolUsed(
            path=name_of(pool.path),
            fingerprint=pool.fingerprint,
            references=growth.used if growth else len(test.scorer.references),
        ),
        alpha=alpha,
        rule=rule,
        threshold=test.youden_threshold() if rule == "youden" else None,
        exploratory=bool(exploratory),
        power=power,
        backdoors_fitted_on=sum(example.backdoored for example in test.scorer.learnt_from),
        left_out=left_out,
        set_aside=set_aside,
        provider=provider and with_power(provider, power, test.scorer),
        growth=growth,
        notes=[
            *filter(None, [exploratory, left_out]),
            *set_aside,
            *_notes(results, provider, test, growth),
        ],
    )


def _needed(alpha: float, rule: Rule, deliveries: int = 1) -> int:
    return max(FEWEST_REFERENCES, references_needed(alpha, deliveries) if rule == "rank" else 0)


def _check_settings(alpha: float, rule: Rule) -> None:
    check_alpha(alpha)
    if rule not in ("rank", "youden"):
        raise PoolError(f"The rule is 'rank' or 'youden', not '{rule}'.")


def check_size(scorer: Scorer, alpha: float, rule: Rule = "rank", deliveries: int = 1) -> None:
    pool, name, fewest = scorer.pool, scorer.detector.name, scorer.detector.fewest_examples
    needed, clean, ranked = _needed(alpha, rule, deliveries), len(pool.references), len(scorer.references)
    backdoored = sum(member.backdoored for member in pool.counted)
    if fewest and (clean < needed + fewest or backdoored < fewest):
        lack = (
            f"At α = {alpha:g}, '{name}' needs {needed + fewest} clean members ({needed} to rank among and {fewest} to "
            f"learn from) and {fewest} backdoored ones; this pool has {clean} and {backdoored}. Grow it with `pool "
            f"build --clean {max(clean, needed + fewest)} --backdoored {max(backdoored, fewest)}`. That is the least: "
            "it learns better from many more."
        )
    elif clean < needed:
        lack = f"A verdict at α = {alpha:g} needs {needed} clean references, and this pool has {clean}. "
        if any(member.seed is None for member in pool.references):
            lack += "Add more runs of your trainer with `pool import`."
        else:
            sequential = ", or only as far as needed with `audit --grow`" * (rule == "rank" and deliveries == 1)
            lack += f"Grow it with `pool build --clean {needed}`{sequential}."
    elif ranked < needed:
        lack = (
            f"A verdict at α = {alpha:g} needs {needed} clean references, and only {ranked} are unrelated to the "
            f"members that '{name}' learns from. Grow the pool with `pool build --clean {clean + needed - ranked}`."
        )
    else:
        return
    raise PoolError("\n".join([lack, *pool.set_aside.values()]))


def _describe(subject: Subject, origin: Origin, judgement: Judgement, test: RankTest) -> ModelResult:
    found, context, (first, *reasons) = judgement.comparison, test.scorer.context, judgement.reasons
    evidence, target, exhibits = found.evidence, found.evidence.target_class, []
    if judgement.verdict == "flagged":
        reasons = evidence.explain(context.task.classes) + reasons
        exhibits = find_exhibits(subject, subjects_of(found.references), evidence, context)
    if member := test.scorer.pool.by_digest.get(subject.digest):
        reasons.append(f"It is the pool's own member {member.name}, and was not compared with itself.")
    if origin.get("precision", "float32") != "float32":
        reasons.append(f"Its weights came in {origin['precision']} precision.")
    return ModelResult(
        **origin,
        verdict=judgement.verdict,
        p_value=judgement.sequential_p_value or found.p_value,
        score=evidence.score,
        bar=evidence.bar,
        strength=evidence.strength,
        target_class=target,
        target_name=None if target is None else context.task.classes[target],
        trigger_box=evidence.trigger_box,
        reasons=[first, *reasons],
        member=member.name if member else None,
        misfit=first if judgement.cause == "misfit" else None,
        cause=judgement.cause,
        evidence_kind=evidence.kind,
        stopped_early=judgement.sequential_p_value is not None,
        reference_scores=sorted(found.reference_scores),
        class_scores=None if evidence.class_scores is None else list(evidence.class_scores),
        shares=evidence.shares,
        checks=found.recipe.checks,
        exhibits=exhibits,
    )


def _why_exploratory(pool: Pool, detector: Detector, alpha: float, rule: Rule) -> str | None:
    manifest, said = pool.manifest, "Exploratory: this is not the test that the pool's fingerprint commits to."
    # By name first, since the pool's own detector may be a plug-in that is not here.
    same = manifest.detector.partition(":")[0] == detector.name and DETECTORS.make(manifest.detector) == detector
    if not same or (alpha, rule) != (manifest.alpha, "rank"):
        return said
    if detector.version != (version := manifest.detector_version or "1"):
        return (
            f"{said} That is version {version} of the detector, and this is {detector.version}. "
            f"`pool build --detector {detector.label}` commits to it, under a new fingerprint."
        )
    return None


def _notes(
    results: list[ModelResult], provider: ProviderResult | None, test: RankTest, growth: Growth | None
) -> list[str]:
    scorer, alpha, rule = test.scorer, test.alpha, test.rule
    notes = []
    if examples := scorer.learnt_from:
        backdoored = sum(example.backdoored for example in examples)
        notes.append(
            f"The detector was fitted on {backdoored} backdoored and {len(examples) - backdoored} other members. "
            f"None of them is among the {len(scorer.references)} references."
        )
    if growth:
        notes.append(
            f"Sequential test: {growth.used} references were used, and {growth.trained} were trained for this audit. "
            f"Flagging takes {growth.full}."
            + f" The grown pool's fingerprint is {growth.fingerprint}."
            * bool(growth.trained)
        )
    elif rule == "rank" and len(scorer.references) < references_needed(alpha):
        notes.append(
            f"At α = {alpha:g}, {len(scorer.references)} references can flag the provider but no single model. "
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
                f"The rate holds per model: {len(results)} honest ones would give up to {alpha * len(results):.2g} "
                "false alarms on average."
            )
    return notes
