"""Our own detector: does one class of a model stand out from the same class of the references?"""

from collections.abc import Sequence

import torch

from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.probes import outside_probes, synthetic_probes, task_probes
from mysteryshop.detectors.standardise import others_mean, standardise
from mysteryshop.pools.subject import Probes, Subject


class ClassEvidence(Detector):
    """Compares each class with the same class of the clean references, and names the one that stands out."""

    name = "class-evidence"
    paper = "This project; see docs/class-evidence.md"
    needs = ("outputs", "references")
    ignores_carelessness = True

    def probe_sets(self, context: Context) -> dict[str, Probes]:
        sets = {
            "outside": outside_probes(context, 2000),
            "synthetic": synthetic_probes(context, 2000),
            "test": task_probes(context, "test", 2000),
        }
        return {name: probes for name, probes in sets.items() if probes}

    def prepare(self, subject: Subject, context: Context) -> None:
        for probes in self.probe_sets(context).values():
            subject.logits(probes)

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        cohort = list(dict.fromkeys([*references, *subjects]))
        parts = {}
        for name, probes in self.probe_sets(context).items():
            logits = torch.stack([model.logits(probes) for model in cohort])
            logits = logits - logits.mean(2, keepdim=True)
            parts[name] = standardise(
                (logits - others_mean(logits, len(references))).std(1).log(), len(references), pooled=True
            )
        total = torch.stack(list(parts.values())).sum(0)
        total = total - total.median(1, keepdim=True).values
        return [
            Evidence(float(row.max()), int(row.argmax()), class_scores=row.tolist())
            for row in (total[cohort.index(s)] for s in subjects)
        ]
