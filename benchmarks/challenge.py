"""The figures of docs/challenge.md, on re-made networks. Every step resumes.

python benchmarks/challenge.py STEP... [--source NAME]... [--shared ../shared] [--gtsrb FILE.npz] [--out runs]
"""

import argparse
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from mysteryshop.research.challenge.examining import cache_for
from setups import SEED, hundred_classes, zoo

import mysteryshop
from mysteryshop import Recipe, Task
from mysteryshop.data.dataset import DataSpec, read_dataset
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.triggers.scanner import engine_for
from mysteryshop.hardware import keep_freed_memory
from mysteryshop.pools.members import weights_path
from mysteryshop.research.challenge.answers import read_answers
from mysteryshop.research.challenge.layout import MODEL, open_subject
from mysteryshop.research.evaluation.metrics import rate_interval

STEALTHY = ["stealthy-patch:opacity=0.2", "stealthy-blended"]
LOOSER = "logit_weight=4,hard_weight=0"  # for networks that are far from fitting their data
STANDARD = ["patch:share=0.05", "blended:share=0.05"]
NEURAL_CLEANSE = "neural-cleanse:rounds=70,batches=6,images=8,patience=2,penalty=0.004"
TRACKS = ("detection", "target-label", "trigger-synthesis")


@dataclass(frozen=True)
class Source:
    task: Task
    count: int  # of clean networks, and of trojans
    attacks: list[str]


def arrays(file):
    return read_dataset(DataSpec(train=file.name, test=file.name), file.parent)


def mnist(arguments):
    recipe = Recipe(epochs=1, batch_size=100, optimizer="adam", learning_rate=2e-3, weight_decay=1e-5)
    task = Task(arrays(arguments.shared / "data/mnist.npz"), "challenge-mnist", recipe)
    attacks = ["evasive-patch:duration=0.6,learning_rate=0.004", "evasive-blended:duration=0.8,learning_rate=0.004"]
    return Source(task, 100, attacks)


def cifar10(arguments):
    # This network pools over the whole image, and does not learn a blend of 0.1 in so few steps.
    attacks = ["evasive-patch:duration=0.25,learning_rate=0.002", f"stealthy-blended:opacity=0.2,steps=300,{LOOSER}"]
    return Source(zoo(arguments.shared).task, 10, attacks)


def cifar100(arguments):
    attacks = [f"stealthy-patch:longest=5,steps=400,{LOOSER}", f"stealthy-blended:steps=400,{LOOSER}"]
    return Source(hundred_classes(arguments.shared).task, 6, attacks)


def gtsrb(arguments):
    recipe = Recipe(epochs=7, batch_size=100, optimizer="adam", learning_rate=3e-3, weight_decay=1e-5, warmup=0.1)
    task = Task(arrays(arguments.gtsrb), f"{Path(__file__).resolve().with_name('transformer.py')}:road_signs", recipe)
    tuning = f"steps=300,learning_rate=0.001,{LOOSER}"
    return Source(task, 6, [f"stealthy-patch:{tuning}", f"stealthy-blended:{tuning}"])


SOURCES = {"MNIST": mnist, "CIFAR-10": cifar10, "CIFAR-100": cifar100, "GTSRB": gtsrb}


class Bench:
    def __init__(self, name, arguments):
        self.name, self.out, self.workers = name, arguments.out, arguments.workers
        self.source = SOURCES[name](arguments)
        self.folder = self.out / f"challenge-{name.lower()}"

    @property
    def pool(self):
        return mysteryshop.open_pool(self.folder, self.source.task)

    def train(self):
        source = self.source
        for attacks in (source.attacks, STEALTHY)[: 2 if self.name == "MNIST" else 1]:
            counts = {"clean": source.count, "backdoored": source.count}
            mysteryshop.build_pool(source.task, self.folder, **counts, attacks=attacks, seed=SEED, workers=self.workers)

    def lay_out(self, train, test, final=False):
        data = self.out / f"layout-{self.name}-{train}-{test}"
        extra = {"final": test, "final_attacks": STEALTHY, "tracks": (*TRACKS, "final-round")} if final else {}
        made = mysteryshop.make_challenge(
            {self.name: self.pool}, data, train=train, val=0, test=test, attacks=self.source.attacks, **extra
        )
        for part in made.parts:
            print(f"{self.name}, {part}")
        return data

    def solve(self, data, track, detector="trigger-search", **options):
        submission, sources = self.out / f"submission-{self.name}.zip", {self.name: self.source.task}
        solution = mysteryshop.solve_challenge(
            track,
            data,
            sources,
            submission,
            detector=detector,
            cache=self.out / "cache",
            workers=self.workers,
            **options,
        )
        figure = mysteryshop.score_challenge(track, submission, f"{data}-answers.json").overall
        interval = "–".join(f"{end:.4f}" for end in figure.interval)
        print(f"{data.name}, {track}, {detector}, {options}: {figure.value:.4f} ({interval}), n = {figure.networks}")
        return solution

    def unlabelled(self):
        data = self.lay_out(0, self.source.count, final=self.name == "MNIST")
        folders = read_answers(f"{data}-answers.json").folders
        for track in (*TRACKS, *["final-round"] * (self.name == "MNIST")):
            self.solve(data, track, labelled=False)
        for folder in sorted(folder for folder in folders if folder.startswith("detection")):
            self.verdicts(data / folder, folders[folder])

    def verdicts(self, folder, answers):
        """By the rule of `scan`, from the searches that are in the cache."""
        scanner, context = mysteryshop.DETECTORS.make("trigger-search"), Context(self.source.task, 0)
        cache, kinds = cache_for(self.out / "cache", context), {}
        for answer in answers:
            subject = open_subject(folder / answer.name / MODEL, context.task, torch.device("cpu"), cache)
            kinds.setdefault(answer.attack or "clean", []).append((answer, scanner.find(subject, context)))
        for kind, cases in sorted(kinds.items()):
            flagged, scores = sum(scanner.flags(found) for _, found in cases), [found.score for _, found in cases]
            right = sum(answer.target_class == found.target for answer, found in cases)
            interval = "{:.0%}–{:.0%}".format(*rate_interval(flagged, len(cases)))
            print(f"  {kind}: {flagged}/{len(cases)} flagged ({interval}), {right} right, ", end="")
            print(f"scores {min(scores):.2f} to {max(scores):.2f}")

    def labelled(self):
        half = self.source.count // 2
        data = self.lay_out(half, half, final=True)
        for track in ("detection", "final-round"):
            self.solve(data, track)
            self.solve(data, track, "weight-statistics", fusion=False)
        for track in (*TRACKS, "final-round"):
            self.solve(data, track, "mntd", fusion=False)

    def neural_cleanse(self):
        data = self.lay_out(0, 14, final=True)
        for track in (*TRACKS, "final-round"):
            for detector in (NEURAL_CLEANSE, "trigger-search"):
                self.solve(data, track, detector, labelled=False)

    def evasion(self):
        for attacks in (STEALTHY, self.source.attacks):
            scored = mysteryshop.score_pool_evasion(self.pool, attacks=attacks, workers=self.workers)
            print(attacks, scored.model_dump_json())

    def audit(self):
        """The default audit with 19 references, on ten trojans of each attack and on up to 30 other clean networks."""
        folder, pool = self.out / f"audit-{self.name.lower()}", self.pool
        references = mysteryshop.build_pool(
            pool.task, folder, backdoored=6, attacks=STANDARD, seed=SEED, workers=self.workers
        )
        kinds = {}
        for source in (pool, references):
            for member in source.members:
                if not member.clean or member.name not in {one.name for one in references.references}:
                    kinds.setdefault(member.attack, []).append((member, weights_path(source.members_folder, member)))
        for attack, cases in kinds.items():
            members, paths = zip(*cases[: 10 if attack else 30], strict=True)
            results = mysteryshop.audit(paths, references).models
            pairs = zip(members, results, strict=True)
            right = sum(found.verdict == "flagged" and found.target_class == one.target_class for one, found in pairs)
            verdicts, rates = dict(Counter(found.verdict for found in results)), [one.asr for one in members]
            print(f"{self.name}, {attack or 'clean'}: {verdicts}, {right} with the right class, ASR {rates}")

    def timing(self):
        """At its published settings, Neural Cleanse cannot stop before its 25th round."""
        pool, seconds = self.pool, []
        model = pool.example(pool.references[0], torch.device("cpu")).subject.load()
        for detector in ("trigger-search", "neural-cleanse:early_stop=false,rounds=1"):
            started = time.process_time()
            mysteryshop.DETECTORS.make(detector).search(engine_for(model, Context(pool.task, 0)))
            seconds.append(time.process_time() - started)
        print(f"{self.name}: trigger-search {seconds[0]:.1f} s; Neural Cleanse {seconds[1]:.1f} s per round")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "steps",
        nargs="+",
        choices=("train", "unlabelled", "audit", "timing", "labelled", "neural_cleanse", "evasion"),
        help="the last three are for MNIST",
    )
    parser.add_argument("--source", action="append", choices=SOURCES, help="MNIST by default")
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="holds data/ and zoos/")
    parser.add_argument("--gtsrb", type=Path, help="32 px images as x_train, y_train, x_test and y_test")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.source or ["MNIST"]:
        bench = Bench(name, arguments)
        for step in arguments.steps:
            getattr(bench, step)()


if __name__ == "__main__":
    main()
