"""How each torch function affects the values of tensors, by its name."""

import enum
from typing import Any


class Rule(enum.Enum):
    PLAIN = enum.auto()  # its results follow from its arguments
    IGNORE = enum.auto()
    WRITE = enum.auto()  # into its first argument
    COPY = enum.auto()  # of its second argument into its first
    COPY_EACH = enum.auto()
    CLONE = enum.auto()
    DEEP_COPY = enum.auto()
    READ = enum.auto()  # it returns no tensor
    INTEGER = enum.auto()  # it makes a Python int
    CONVERT = enum.auto()  # to another device or dtype
    LIKE = enum.auto()  # it takes only the shape or type of its first argument
    EMPTY = enum.auto()
    COMPARE = enum.auto()
    FINITE = enum.auto()
    NOT_FINITE = enum.auto()
    CONVOLUTION = enum.auto()
    EMBEDDING = enum.auto()
    CLASSES = enum.auto()
    HOST_LENGTHS = enum.auto()
    SUPPRESSION = enum.auto()  # of overlapping boxes, which at worst keeps them all
    GATHER = enum.auto()  # from all ranks, which are taken to hold the same
    COLLECTIVE = enum.auto()  # any other exchange between ranks


_NAMES = {
    Rule.IGNORE: """__get__ __set__ __len__ size dim numel stride data_ptr element_size backward
        is_contiguous is_floating_point is_complex untyped_storage requires_grad_ detach_ grad view
        view_as transpose permute t unsqueeze squeeze expand expand_as detach unsqueeze_ squeeze_
        transpose_ t_ record_stream set_""",
    Rule.WRITE: """__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __ifloordiv__ __imod__
        __iand__ __ior__ __ixor__ __ipow__ __ilshift__ __irshift__ __idiv__""",
    Rule.COPY: "copy_",
    Rule.COPY_EACH: "_foreach_copy_",
    Rule.CLONE: "clone contiguous",
    Rule.DEEP_COPY: "__deepcopy__",
    Rule.READ: "tolist equal allclose __contains__ __repr__ __format__",
    Rule.INTEGER: "__int__ __index__",
    Rule.CONVERT: "to cuda cpu type type_as as_tensor asarray tensor",
    Rule.LIKE: """zeros_like ones_like full_like rand_like randn_like randint_like new_zeros
        new_ones new_full new_tensor""",
    Rule.EMPTY: "empty empty_like new_empty empty_strided",
    Rule.COMPARE: "gt ge lt le eq ne __gt__ __ge__ __lt__ __le__ __eq__ __ne__ bool isclose",
    Rule.FINITE: "isfinite",
    Rule.NOT_FINITE: "isnan isinf isposinf isneginf",
    Rule.CONVOLUTION: """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
        convolution""",
    Rule.EMBEDDING: "embedding",
    Rule.CLASSES: "one_hot",
    Rule.HOST_LENGTHS: "ctc_loss",
    Rule.SUPPRESSION: "nms",
    Rule.GATHER: "all_gather all_gather_into_tensor all_gather_single",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


def rule_for(function: Any) -> Rule:
    name = getattr(function, "__name__", "").partition(".")[0]  # "add_.Tensor" is an overload
    in_place = name.endswith("_") and not name.endswith("__")
    if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
        return Rule.GATHER if _RULES.get(name) is Rule.GATHER else Rule.COLLECTIVE
    return _RULES.get(name, Rule.WRITE if in_place else Rule.PLAIN)
