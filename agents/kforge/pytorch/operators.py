"""What each node of Dynamo's graph is to a region. An operator that the front end learns to read is taken here too."""

import enum
import inspect
import operator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kforge.compiler.frontend.torch.as_numpy import covers
from kforge.compiler.frontend.torch.layers import LayerCode

Node = Any


class Role(enum.Enum):
    GEMM = "gemm"
    REDUCTION = "reduction"
    POINTWISE = "pointwise"
    VIEW = "view"  # or a size: it computes nothing, and can stand anywhere after its operands
    IDLE = "idle"  # an input or a new tensor
    KEPT = "kept"  # by PyTorch, and it changes no tensor
    OTHER = "other"  # it may have any effect, so nothing is moved across it


NARROW = (torch.float16, torch.bfloat16)
RESHAPES = {*"view reshape flatten unflatten squeeze unsqueeze view_as reshape_as".split()}
CASTS = {*"to type type_as float half bfloat16".split()}
EXPANDS = {"expand", "expand_as", "broadcast_to"}
IDENTITIES = {"contiguous", "clone", "dropout"}
CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}

_TYPES = (*NARROW, torch.float32, torch.int64, torch.int32, torch.bool)
_GEMMS = {*"linear matmul mm addmm einsum".split()}
_REDUCTIONS = {*"sum mean prod var std amax amin max min logsumexp softmax log_softmax vector_norm normalize".split()}
_REDUCTIONS |= {*"layer_norm rms_norm group_norm mse_loss cross_entropy nll_loss".split()}
_REDUCTIONS |= {*"cumsum cumprod l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy_with_logits".split()}
_REDUCTIONS |= {*"soft_margin_loss hinge_embedding_loss margin_ranking_loss cosine_embedding_loss any all dot".split()}
_REDUCTIONS |= {"batch_norm", *(f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3))}
# The front end reads these, but has no kernel for them that could win, or no gradient. attention.py takes some.
_LEFT = {*"scaled_dot_product_attention bmm baddbmm embedding index index_select detach copy".split()}
_LEFT |= {"feature_dropout", "prelu", "zeros_like", "ones_like", "full_like"}
_LEFT |= {*"fill zero empty_like new_empty index_put pixel_shuffle pixel_unshuffle _weight_norm".split()}
_LEFT |= {f"{kind}_cell" for kind in ("rnn_tanh", "rnn_relu", "gru", "lstm")}
_LEFT |= {f"adaptive_max_pool{rank}d" for rank in (1, 2, 3)}
_LEFT |= {*"argmax argmin logcumsumexp binary_cross_entropy poisson_nll_loss triplet_margin_loss norm".split()}
_LEFT |= {*"pairwise_distance cosine_similarity tensordot eye diag diag_embed diagonal trace".split()}
_LEFT |= {*"new_zeros new_ones new_full nansum count_nonzero inner bilinear multi_margin_loss rrelu".split()}
_LEFT |= {*"alpha_dropout remainder fmod floor_divide round logit".split()}
_HARMLESS = {*"topk sort".split()}
_FACTORIES = {*"arange ones zeros full empty tensor scalar_tensor".split()}
_ATEN_NAMES = {"cross_entropy": "cross_entropy_loss", "vector_norm": "linalg_vector_norm", "logsigmoid": "log_sigmoid"}
_ATEN_NAMES |= {"truediv": "div", "and_": "__and__", "or_": "__or__", "invert": "bitwise_not", "getitem": "slice"}
_ATEN_NAMES |= {"normalize": "linalg_vector_norm", "softsign": "abs"} | dict.fromkeys(CASTS, "to")
_IN_PLACE = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv"}
_SPELLINGS = {"log_sigmoid": "logsigmoid", "__eq__": "eq"}  # PyTorch 2.11 records `==` as that method
_HOMES = {"F": torch.nn.functional, "torch": torch, "torch.linalg": torch.linalg, "operator": operator}
_HOMES |= {"torch._C._nn": torch._C._nn}
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype)


def value_of(node: Node) -> Any:
    """A tensor without data, a size, or a tuple of them."""
    return node.meta.get("example_value")


def tensors_of(node: Node) -> list[Any]:
    return [each for each in tree_leaves(value_of(node)) if isinstance(each, torch.Tensor)]


def learns(node: Node) -> bool:
    return any(each.requires_grad for each in tensors_of(node))


def is_integer(tensor: Any) -> bool:
    return not tensor.is_floating_point() and tensor.dtype != torch.bool


def name_of(node: Node) -> str:
    """Of its function or method, in the form that writes to no operand."""
    name = _own_name(node)
    return _IN_PLACE.get(name, name if name in _ATEN_NAMES else name.removesuffix("_"))


def home_of(node: Node) -> str | None:
    """The module that has its function. None for a method, and for a function that only has the name of PyTorch's."""
    found = (home for home, module in _HOMES.items() if getattr(module, _own_name(node), None) is node.target)
    return next(found, None) if node.op == "call_function" else None


def writes(node: Node) -> bool:
    """Whether it overwrites its first operand."""
    names = inspect.signature(node.target).parameters if inspect.isfunction(node.target) else ()
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return name_of(node) != _own_name(node) or bool(given.get("inplace"))


def is_size(node: Node) -> bool:
    return isinstance(value_of(node), int | torch.SymInt | torch.Size) and node.op != "placeholder"


def role_of(node: Node) -> Role:
    if node.op in ("placeholder", "get_attr"):
        return Role.IDLE
    if node.op not in ("call_function", "call_method"):
        return Role.OTHER
    name, made = name_of(node), tensors_of(node)
    is_pytorchs = node.op == "call_method" or home_of(node) is not None
    if is_size(node) and name != "item":
        return Role.VIEW
    if node.target is getattr and node.args[1] in ("T", "mT"):
        return Role.VIEW
    if name in _FACTORIES and is_pytorchs and not any(map(tensors_of, node.all_input_nodes)):
        return Role.IDLE
    is_read = covers(LayerCode, _ATEN_NAMES.get(name, name))
    if not (is_pytorchs and made and (is_read or name in _HARMLESS)) or _may_update(node):
        return Role.OTHER
    is_taken = is_read and name not in _LEFT and is_plain(node)
    is_taken = is_taken and _is_covered_form(node)
    if statistics_of(node) and not (is_taken and all(map(_is_own_buffer, statistics_of(node)))):
        return Role.OTHER
    if writes(node):
        return Role.POINTWISE if is_taken and _overwrites_its_own(node) and not _works_on_integers(node) else Role.OTHER
    if is_taken and (name == "dropout" or all(_is_view(each, node) for each in made)):
        return Role.VIEW
    if not (is_taken and isinstance(value_of(node), torch.Tensor)) or _works_on_integers(node):
        return Role.KEPT
    if name in CONVOLUTIONS:
        return Role.GEMM
    is_pairwise = name in ("max", "min") and len(node.all_input_nodes) > 1
    return (
        Role.GEMM if name in _GEMMS else Role.REDUCTION if name in _REDUCTIONS and not is_pairwise else Role.POINTWISE
    )


def is_plain(node: Node) -> bool:
    """Whether its tensors and other arguments are of kinds that a region can have."""
    return _has_plain_tensors(node) and _has_plain_arguments(node)


def factors_of(node: Node) -> list[Any]:
    """The two tensors that a GEMM multiplies."""
    leaves = tree_leaves((node.args, node.kwargs))
    operands = [value_of(each) for each in leaves if isinstance(each, torch.fx.Node)]
    return operands[1:3] if name_of(node) == "addmm" else operands[:2]


def statistics_of(node: Node) -> list[Node]:
    """The running statistics that a batch norm updates."""
    given = _batch_norm_operands(node) if name_of(node) == "batch_norm" else {}
    return [each for name in ("running_mean", "running_var") if given.get("training") and (each := given.get(name))]


def _batch_norm_operands(node: Node) -> dict[str, Any]:
    names = "running_mean running_var weight bias" if home_of(node) == "F" else "weight bias running_mean running_var"
    return dict(zip(["input", *names.split(), "training"], node.args, strict=False)) | dict(node.kwargs)


def _is_own_buffer(node: Node) -> bool:
    """An input of the whole graph that nothing else reads, so that its update may come later."""
    return hasattr(node, "_dynamo_source") and len(node.users) == 1


def _own_name(node: Node) -> str:
    name = node.target if isinstance(node.target, str) else str(getattr(node.target, "__name__", ""))
    return _SPELLINGS.get(name, name.removeprefix("linalg_"))


def _may_update(node: Node) -> bool:
    """An instance norm's running statistics, the rows of an embedding with `max_norm`, or an `out`."""
    if name_of(node) == "embedding":
        return dict(zip("abcm", node.args, strict=False)).get("m", node.kwargs.get("max_norm")) is not None
    return name_of(node) == "instance_norm" or node.kwargs.get("out") is not None


def _has_plain_tensors(node: Node) -> bool:
    """On one device, and with sizes that are known before the graph runs."""
    tensors = [each for part in (node, *node.all_input_nodes) for each in tensors_of(part)]
    sizes = [size for each in tensors if each.layout == torch.strided and not each.is_nested for size in each.shape]
    return (
        all(isinstance(each, torch._subclasses.FakeTensor) and each.layout == torch.strided for each in tensors)
        and all(each.dtype in _TYPES and each.device == tensors[0].device for each in tensors)
        and all(size > 0 if isinstance(size, int) else size.node.has_hint() for size in sizes)
    )


def _has_plain_arguments(node: Node) -> bool:
    """Tensors and literals. The sizes of a reshape are read off its result, and so may be any."""
    if name_of(node) in RESHAPES | EXPANDS | CASTS | IDENTITIES:
        return True
    found: list[Any] = []
    torch.fx.node.map_aggregate((node.args, dict(node.kwargs)), found.append)
    return all(
        bool(tensors_of(each)) if isinstance(each, torch.fx.Node) else isinstance(each, _LITERALS) for each in found
    )


def _is_covered_form(node: Node) -> bool:
    name, operands = name_of(node), [each for part in node.all_input_nodes for each in tensors_of(part)]
    if not (node.args and operands):
        return False
    if name == "dropout":
        given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
        return bool(given.get("p") == 0 or given.get("training", given.get("train")) is False)
    if name in _GEMMS:  # one of two batches of matrices is attention's
        ranks = [each.ndim for each in factors_of(node)]
        is_pair = len(ranks) == 2 and (name != "einsum" or len(operands) == 2)
        return is_pair and min(ranks) == 2 and value_of(node).is_floating_point()
    if name == "batch_norm":  # in evaluation mode it is elementwise
        return bool(_batch_norm_operands(node).get("training"))
    if name == "getitem":
        return len(node.all_input_nodes) == 1
    if name in CASTS:
        return bool(operands[0].is_floating_point() <= value_of(node).is_floating_point())
    if name in RESHAPES:
        return bool(value_of(node).dtype == operands[0].dtype)
    if name in ("cross_entropy", "nll_loss"):
        return len(operands) in (2, 3) and not operands[1].is_floating_point()
    return node.kwargs.get("rounding_mode") is None


def _works_on_integers(node: Node) -> bool:
    """As `ids != 0` does. Kernels take integers only in the range that was checked, and a later batch may leave it."""
    operands = [each for part in node.all_input_nodes for each in tensors_of(part)]
    return any(map(is_integer, operands)) and not any(each.is_floating_point() for each in operands)


def _is_view(tensor: Any, node: Node) -> bool:
    return any(torch._C._is_alias_of(tensor, each) for part in node.all_input_nodes for each in tensors_of(part))


def _overwrites_its_own(node: Node) -> bool:
    """Whether nothing else sees the tensor that it writes to, so that it could as well make a new one."""
    first = node.args[0]
    if not isinstance(first, torch.fx.Node) or len(first.users) > 1:
        return False
    return role_of(first) in (Role.GEMM, Role.REDUCTION, Role.POINTWISE)
