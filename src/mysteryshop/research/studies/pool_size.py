"""How many members a pool needs."""

from random import Random

import numpy as np

from mysteryshop.charts.svg import Series, line_chart
from mysteryshop.detectors.methods.model_distance import ModelDistance
from mysteryshop.errors import Unsupported
from mysteryshop.progress import track
from mysteryshop.research.evaluation.separation import Scores
from mysteryshop.research.studies.results import Findings, Row, Table
from mysteryshop.research.studies.selection import Selection, by_label
from mysteryshop.verdicts.ranks import FEWEST_REFERENCES

_SMALLEST, _LARGEST = 2, 40


def pool_size(selection: Selection) -> Findings:
    for name, detector in selection.detectors.items():
        if detector.fewest_examples:
            raise Unsupported(
                f"'{name}' would be cross-fitted anew on every sub-pool. Run the study 'significance' with several "
                "values of --most instead."
            )
    training, test = selection.split()
    clean, backdoored = by_label(training)
    largest = min(len(clean), len(backdoored), _LARGEST)
    rows: list[Row] = []
    lines = []
    for name, detector in selection.detectors.items():
        selection.scores(detector, clean, backdoored + test)
        # The other detectors need a spread of the references.
        smallest = _SMALLEST if isinstance(detector, ModelDistance) else FEWEST_REFERENCES
        sizes, points = range(smallest, max(smallest, largest) + 1), []
        for size in track(sizes, f"Sub-pools, {name}", len(sizes)):
            random = Random(selection.pool.seed("sub-pools", size))  # every detector meets the same ones
            youdens = []
            for _ in range(selection.settings.draws):
                references = random.sample(clean, size)
                members = references + random.sample(backdoored, min(size, len(backdoored)))
                mistakes = Scores(detector, members + test, references, selection.context).mistakes(test, members)
                assert mistakes is not None
                youdens.append(mistakes.youden)
            mean, (low, high) = float(np.mean(youdens)), np.quantile(youdens, (0.025, 0.975)).tolist()
            rows.append({"detector": name, "m": size, "mean_j": mean, "mean_j_low": low, "mean_j_high": high})
            points.append((float(size), mean))
        lines.append(Series(name, points))
    tested_clean, tested_backdoored = map(len, by_label(test))
    note = (
        f"Each m has {selection.settings.draws} sub-pools of m clean and m backdoored members, drawn from "
        f"{len(clean)} and {len(backdoored)}. The range holds 95% of them. All are tested on the same {tested_clean} "
        f"clean and {tested_backdoored} backdoored members, whose own sampling error is not in the range."
    )
    lowest = min(0, *(youden for line in lines for _, youden in line.points))
    plot = line_chart(lines, "Members of each kind, m", "Mean J", y_range=(lowest, 1))
    return Findings([Table(name="sizes", title="J against the size of the pool", rows=rows)], {"j": plot}, [note])
