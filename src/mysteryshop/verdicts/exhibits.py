"""Evidence to look at: the images that a suspect pulls into the attacked class far more than the references do."""

import io
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mysteryshop.data.images import to_pixels
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.methods.class_evidence import ClassEvidence
from mysteryshop.detectors.probes import logits_of
from mysteryshop.runtime.subject import Probes, Subject
from mysteryshop.verdicts.results import Exhibit

_PER_SOURCE = 8
_LEAST_PULL = 0.1  # in probability


def find_exhibits(
    subject: Subject, references: Sequence[Subject], target: int, context: Context, *, trigger: bool = False
) -> list[Exhibit]:
    """Where the evidence is of a `trigger`, images without a stamp would only mislead."""
    models, every = [subject, *references], ClassEvidence().probe_sets(context)
    sets = [(source, probes) for source, probes in every.items() if source == "stamped" or not trigger]
    return [item for source, probes in sets for item in _pulled(models, target, source, probes, context)]


def _pulled(models: Sequence[Subject], target: int, source: str, probes: Probes, context: Context) -> Iterator[Exhibit]:
    own, *others = (logits_of(model, probes, context).T.softmax(0)[target].clone() for model in models)
    usual = torch.stack(others)
    # Against the keenest reference, so that images on which honest models disagree do not count.
    pulls, index = (own - usual.amax(0)).topk(min(_PER_SOURCE, len(own)))
    chosen = index[pulls >= _LEAST_PULL].tolist()
    images = _images_at(probes, chosen)
    for place in chosen:
        yield Exhibit(
            source=source,
            label=probes.label_of(place) if probes.label_of else None,
            probability=float(own[place]),
            reference_probability=float(usual[:, place].mean()),
            png=png_of(images[place]),
        )


def _images_at(probes: Probes, places: list[int]) -> dict[int, Tensor]:
    found: dict[int, Tensor] = {}
    start = 0
    for batch in probes.batches() if places else ():
        found |= {place: batch[place - start].clone() for place in places if start <= place < start + len(batch)}
        start += len(batch)
        if len(found) == len(places):
            break
    return found


def png_of(image: Tensor) -> bytes:
    """`image` is [C, H, W] in [0, 1]."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(to_pixels(image[None].cpu())[0].squeeze(2).numpy()).save(file, "PNG")
    return file.getvalue()
