"""Which names in a pickle may be mentioned, and which may be called. Whoever loads the file makes those calls."""

import re
import sys
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.formats import ASK_FOR_WEIGHTS, excerpt

COMPILER = "torch._dynamo.eval_frame.OptimizeContext"

# Values that training scripts keep beside the weights, and that are pickled as calls.
_RECORDS = re.compile(
    r"""
    numpy\.(dtype|_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer))
    | numpy\.random\.(_pickle\.__\w+_ctor|bit_generator\.\w+Sequence)
    | pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path
    | datetime\.(date|datetime|time|timedelta|timezone)
    | collections\.(Counter|defaultdict|deque)
    | builtins\.(complex|frozenset|range|slice)
    | argparse\.Namespace | types\.SimpleNamespace | decimal\.Decimal | fractions\.Fraction
    | functools\.partial | re\._compile
    | torch\.(device|torch_version\.TorchVersion|nn\.backends\.thnn\._get_thnn_function_backend)
    | torch\._dynamo\.eval_frame\.OptimizeContext
    """,
    re.VERBOSE,
)
# An enum's member is pickled as a call of its class with its value, so only their names can tell the two apart.
_ENUMS = re.compile(r".*\.(?=[A-Z])\w*(Enum|Fn|Format|Kind|Method|Mode|Names?|Option|Split|Stage|Status|Strategy|Type)")
_ENUM_VALUES = re.compile(r"[\w-]{0,64}")
# The rest of the standard library has no place in a checkpoint, and holds most of the ways to run a command.
_HARMLESS_MENTIONS = re.compile(
    r"builtins\.(bool|bytearray|bytes|dict|float|getattr|int|list|object|set|str|tuple)"
    r"|collections\.OrderedDict|contextlib\.nullcontext|_codecs\.encode|typing\.Any|uuid\.UUID"
)
_TENSOR_CLASSES = re.compile(r"torch\.(\w+\.)*\w*(Tensor|Storage|Parameter)")
_UNSUPPORTED_TENSORS = re.compile(r"torch\._utils\._rebuild_\w+|torch\.serialization\._get_layout")


def full_name(module: str, name: str) -> str:
    """The name as Python 3 resolves it: protocol 2 writes the names of Python 2."""
    module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
    full = f"{module}.{name}"
    standard = {module.partition(".")[0], *name.split(".")[:-1]} & sys.stdlib_module_names
    if standard and not (_RECORDS.fullmatch(full) or _HARMLESS_MENTIONS.fullmatch(full)):
        raise forbidden_call(full)
    return full


def is_record(name: str, arguments: tuple[object, ...]) -> bool:
    match arguments:
        case (int() | str() as value,) if _ENUMS.fullmatch(name):
            return isinstance(value, int) or _ENUM_VALUES.fullmatch(value) is not None
    return _RECORDS.fullmatch(name) is not None


def is_tensor_class(name: str) -> bool:
    return _TENSOR_CLASSES.fullmatch(name) is not None


def forbidden_call(name: str) -> ModelError:
    if _UNSUPPORTED_TENSORS.fullmatch(name):
        return ModelError(f"It holds sparse, quantised or other special tensors ({excerpt(name)}). {ASK_FOR_WEIGHTS}")
    return ModelError(
        f"Its pickle would call '{excerpt(name)}', which no file of data needs. Nothing was run. "
        f"Do not open the file with torch.load or pickle. {ASK_FOR_WEIGHTS}"
    )
