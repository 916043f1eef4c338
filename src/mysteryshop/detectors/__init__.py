"""Detectors by name. Each has a file in `methods`; the rest of this package is what they share."""

from mysteryshop.detectors.base import Detector
from mysteryshop.registry import Registry

DETECTORS: Registry[Detector] = Registry(
    Detector,
    {
        "class-evidence": "mysteryshop.detectors.methods.class_evidence:ClassEvidence",
        "model-distance": "mysteryshop.detectors.methods.model_distance:ModelDistance",
        "trigger-search": "mysteryshop.detectors.methods.trigger_search:TriggerSearch",
        "neural-cleanse": "mysteryshop.detectors.methods.neural_cleanse:NeuralCleanse",
        "tabor": "mysteryshop.detectors.methods.tabor:Tabor",
        "k-arm": "mysteryshop.detectors.methods.k_arm:KArm",
        "pixel-backdoor": "mysteryshop.detectors.methods.pixel_backdoor:PixelBackdoor",
        "dl-tnd": "mysteryshop.detectors.methods.dl_tnd:DlTnd",
        "mm-bd": "mysteryshop.detectors.methods.mm_bd:MmBd",
        "abs": "mysteryshop.detectors.methods.abs:Abs",
        "ex-ray": "mysteryshop.detectors.methods.ex_ray:ExRay",
        "df-tnd": "mysteryshop.detectors.methods.df_tnd:DfTnd",
        "soda": "mysteryshop.detectors.methods.soda:Soda",
        "scale-up": "mysteryshop.detectors.methods.scale_up:ScaleUp",
        "strip": "mysteryshop.detectors.methods.strip:Strip",
        "modeldiff": "mysteryshop.detectors.methods.modeldiff:ModelDiff",
        "accuracy": "mysteryshop.detectors.methods.accuracy:Accuracy",
        "specificity": "mysteryshop.detectors.methods.specificity:Specificity",
        "mntd": "mysteryshop.detectors.methods.mntd:Mntd",
        "ulp": "mysteryshop.detectors.methods.ulp:Ulp",
        "topological": "mysteryshop.detectors.methods.topological:Topological",
        "weight-statistics": "mysteryshop.detectors.methods.weight_statistics:WeightStatistics",
        "weight-series": "mysteryshop.detectors.methods.weight_series:WeightSeries",
        "linear-weights": "mysteryshop.detectors.methods.linear_weights:LinearWeights",
    },
)
