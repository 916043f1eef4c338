"""Evidence to look at: the images that a suspect pulls into the attacked class far more than the references do.

A report may go to the provider, so it shows no image that the pool tests with, and none of the test images.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mysteryshop.data.images import batch_size_for, to_pixels
from mysteryshop.detectors.base import Context, Evidence
from mysteryshop.detectors.probes import Source, probe_sets
from mysteryshop.files import seed_from
from mysteryshop.runtime.subject import Probes, Subject
from mysteryshop.verdicts.results import Exhibit

_PER_SOURCE, _SHORTLISTED, _DRAWN = 8, 32, 1000
_SHORTLISTING_REFERENCES = 2  # all of them on every image would cost as much as the audit
_LEAST_PULL = 0.1  # in probability


def find_exhibits(
    subject: Subject, references: Sequence[Subject], evidence: Evidence, context: Context
) -> list[Exhibit]:
    if (target := evidence.target_class) is None:
        return []
    sets = probe_sets(_showable(context), _DRAWN, _DRAWN)
    # Where the evidence is of a trigger, images without a stamp would only mislead.
    sources: list[Source] = (
        ["stamped"] if evidence.kind == "trigger" else [source for source in sets if source != "test"]
    )

    def pulled(probes: Probes, others: Sequence[Subject], count: int) -> tuple[list[int], Tensor, Tensor]:
        """Against the keenest reference, so that images on which honest models disagree do not count."""
        own, *usual = (model.logits(probes).softmax(1)[:, target] for model in (subject, *others))
        pulls, index = (own - torch.stack(usual).amax(0)).topk(min(count, len(own)))
        return index[pulls >= _LEAST_PULL].tolist(), own, torch.stack(usual).mean(0)

    def exhibits(source: str, probes: Probes) -> Iterator[Exhibit]:
        if shortlist := sorted(pulled(probes, references[:_SHORTLISTING_REFERENCES], _SHORTLISTED)[0]):
            images = _images_at(probes, shortlist)
            batches = images.split(batch_size_for(context.task.data.shape))
            shortlisted = Probes(f"{probes.key}/{shortlist}", lambda: map(torch.clone, batches))
            chosen, own, usual = pulled(shortlisted, references, _PER_SOURCE)
            for place in chosen:
                yield Exhibit(
                    source=source,
                    label=probes.label_of(shortlist[place]) if probes.label_of else None,
                    probability=float(own[place]),
                    reference_probability=float(usual[place]),
                    png=png_of(images[place]),
                )

    return [exhibit for source in sources for exhibit in exhibits(source, sets[source])]


def _showable(context: Context) -> Context:
    """Other random draws, on the training images, which the provider has, and the outside groups that test nothing.

    Naming those gives a provider no more than any group that the task lacks, and stated power is measured on them.
    """
    task, outside = context.task, context.task.data.outside
    groups = sorted(set(outside.labels.tolist()) - set(context.outside_groups)) if outside else []
    public = replace(task, data=replace(task.data, test=task.training()[0]))
    return Context(public, seed_from(context.secret, "exhibits"), groups)


def _images_at(probes: Probes, places: list[int]) -> Tensor:
    found, start = [], 0
    for batch in probes.batches():
        found.append(batch[[place - start for place in places if start <= place < start + len(batch)]])
        start += len(batch)
    return torch.cat(found)


def png_of(image: Tensor) -> bytes:
    """`image` is [C, H, W] in [0, 1]."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(to_pixels(image[None].cpu())[0].squeeze(2).numpy()).save(file, "PNG")
    return file.getvalue()
