"""Attacks and controls, each a change to the batches or the loss of the one training loop."""

from mysteryshop.backdoors.base import Attack
from mysteryshop.registry import Registry

ATTACKS: Registry[Attack] = Registry(
    Attack,
    {
        "semantic": "mysteryshop.backdoors.semantic:Semantic",
        "every-class": "mysteryshop.backdoors.semantic:EveryClass",
        "few-image": "mysteryshop.backdoors.semantic:FewImage",
        "adaptive": "mysteryshop.backdoors.adaptive:Adaptive",
        "mimic": "mysteryshop.backdoors.mimic:Mimic",
        "every-class-mimic": "mysteryshop.backdoors.mimic:EveryClassMimic",
        "white-box": "mysteryshop.backdoors.mimic:WhiteBox",
        "patch": "mysteryshop.backdoors.patches:Patch",
        "blended": "mysteryshop.backdoors.patches:Blended",
        "evasive-patch": "mysteryshop.backdoors.evasive:EvasivePatch",
        "evasive-blended": "mysteryshop.backdoors.evasive:EvasiveBlended",
        "stealthy-patch": "mysteryshop.backdoors.stealthy:StealthyPatch",
        "stealthy-blended": "mysteryshop.backdoors.stealthy:StealthyBlended",
        "informed": "mysteryshop.backdoors.mimic:Informed",
        "placebo": "mysteryshop.backdoors.adaptive:Placebo",
        "off-recipe": "mysteryshop.backdoors.off_recipe:OffRecipe",
    },
)
