"""Which of the names in a pickle may be mentioned, and which may be called."""

import re
import sys
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.formats import ASK_FOR_WEIGHTS, excerpt

# PyTorch's restricted loader makes these calls itself, so the screen checks their arguments.
TENSOR_BUILDERS = frozenset(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
PARAMETER_BUILDERS = frozenset({"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"})
CONTAINERS = frozenset({"collections.OrderedDict", "collections.Counter", "builtins.set", "torch.Size"})
SMALL_VALUES = frozenset({"torch.device", "builtins.complex"})

# Not a real function: see `pytorch_files._without_class_sources`.
CLASS_IN_RECORD = "stand_in.class_in_record"

# Values that training scripts keep beside the weights, and that are pickled as calls. A stand-in takes the call.
_RECORDS = re.compile(
    r"""
    numpy\.(dtype|_?core\.multiarray\.(scalar|_reconstruct)|random\.(_pickle\.__\w+_ctor|bit_generator\.\w+Sequence))
    | pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path
    | datetime\.(date|datetime|time|timedelta|timezone)
    | collections\.(defaultdict|deque)
    | builtins\.(bytes|frozenset|range|slice)
    | argparse\.Namespace | types\.SimpleNamespace | decimal\.Decimal | fractions\.Fraction
    | torch\.(torch_version\.TorchVersion|nn\.backends\.thnn\._get_thnn_function_backend)
    | torchvision\.transforms\.functional\.InterpolationMode
    | (transformers\.(trainer_utils|training_args)|accelerate\.utils\.dataclasses)\.\w+(Strategy|Type|Names)
    """,
    re.VERBOSE,
)
# The rest of the standard library has no place in a checkpoint, and holds most of the ways to run a command.
_HARMLESS_MENTIONS = re.compile(
    r"builtins\.(bool|bytearray|dict|float|getattr|int|list|object|str|tuple)|_codecs\.encode|typing\.Any|uuid\.UUID"
)
# The loader resolves these names itself, so no stand-in can take their place.
_NEVER_STOOD_IN_FOR = re.compile(
    r"torch\.((cuda\.)?(sparse\.)?|storage\.|serialization\.|_utils\.|_tensor\.|nn\.parameter\.)\w+"
    r"|(builtins|collections|_codecs)\.\w+"
)
_UNSUPPORTED_TENSORS = re.compile(r"torch\._utils\._rebuild_\w+|torch\.serialization\._get_layout")


def full_name(module: str, name: str) -> str:
    """The name as Python 3 resolves it: protocol 2 writes the names of Python 2."""
    module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
    full = f"{module}.{name}"
    known = full in CONTAINERS or full in SMALL_VALUES or is_record(full) or _HARMLESS_MENTIONS.fullmatch(full)
    if module.partition(".")[0] in sys.stdlib_module_names and not known:
        raise forbidden_call(full)
    return full


def is_record(name: str) -> bool:
    return _RECORDS.fullmatch(name) is not None


def has_stand_in(name: str) -> bool:
    return is_record(name) or not (name == CLASS_IN_RECORD or _NEVER_STOOD_IN_FOR.fullmatch(name))


def forbidden_call(name: str) -> ModelError:
    if _UNSUPPORTED_TENSORS.fullmatch(name):
        return ModelError(f"It holds sparse, quantised or other special tensors ({excerpt(name)}). {ASK_FOR_WEIGHTS}")
    return ModelError(
        f"Its pickle would call '{excerpt(name)}', which no file of weights needs. Nothing was run. "
        f"Do not open the file with torch.load. {ASK_FOR_WEIGHTS}"
    )
