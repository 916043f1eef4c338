import io

import numpy as np
import torch
from PIL import Image
from tiny import CPU

from mysteryshop import audit
from mysteryshop.data.images import to_pixels
from mysteryshop.detectors.base import Evidence
from mysteryshop.detectors.probes import SOURCES, probe_sets
from mysteryshop.runtime.subject import Subject
from mysteryshop.verdicts.exhibits import find_exhibits

DETECTOR = "class-evidence:search_classes=0,images=500"


def test_a_report_shows_no_probe_and_no_test_image(task, pool):
    references = [pool.example(member, CPU).subject for member in pool.references]
    greedy = Subject.of_function(lambda images: torch.eye(4)[:1].expand(len(images), -1) * 9, task)
    found = [
        find_exhibits(greedy, references, Evidence(9, 0, kind=kind), pool.context()) for kind in ("class", "trigger")
    ]
    exhibits = {np.asarray(Image.open(io.BytesIO(one.png))).tobytes(): one.source for one in [*found[0], *found[1]]}
    assert set(exhibits.values()) == set(SOURCES) - {"test"}
    # Training images are the provider's own, and with no augmentation their probes are those very images.
    secret = [probes for source, probes in probe_sets(pool.context(), 2000, 8000).items() if source != "training"]
    images = to_pixels(torch.cat([batch for probes in secret for batch in probes.batches()]))
    assert not exhibits.keys() & {image.numpy().tobytes() for image in images}


def test_evidence_in_all_classes_at_once_names_none(task, pool, honest, monkeypatch):
    monkeypatch.setattr("mysteryshop.detectors.methods.class_evidence._BAR_MARGIN", 0.7)  # tiny networks are noisy
    model, directions = task.with_weights(honest[0]), torch.randn(192, 4, generator=torch.Generator().manual_seed(0))
    training = task.data.train.floats().flatten(1) @ directions

    def backdoored(images):
        """Each class takes a few images of its own choosing."""
        return model(images) + 2 * ((images.flatten(1) @ directions - training.quantile(0.95, 0)) > 0)

    (result,) = audit(backdoored, pool, detector=DETECTOR).models
    assert (result.verdict, result.evidence_kind) == ("flagged", "every class")
    assert (result.target_class, result.target_name, result.exhibits) == (None, None, [])
    assert not any("strongest for class" in reason for reason in result.reasons)
