"""Which names a task may use. They become variables in both Python and C++."""

import keyword
import re

_CPP_KEYWORDS = re.compile(
    "alignas|alignof|and_eq|asm|auto|bitand|bitor|bool|case|catch|char|char(8|16|32)_t|co_(await|return|yield)|compl|"
    "concept|const|const(eval|expr|init)|(const|dynamic|reinterpret|static)_cast|decltype|default|delete|do|double|"
    "enum|explicit|export|extern|false|float|friend|goto|inline|int|long|mutable|namespace|new|noexcept|not_eq|"
    "nullptr|operator|or_eq|private|protected|public|register|requires|short|signed|sizeof|static|static_assert|"
    "struct|switch|template|this|thread_local|throw|true|typedef|typeid|typename|typeof|union|unsigned|using|virtual|"
    "void|volatile|wchar_t|xor|xor_eq"
)
_CUDA = re.compile(r"threadIdx|blockIdx|blockDim|gridDim|warpSize|cudaStream_t|size_t|u?int\d+_t|_[_A-Z]\w*")
_RESERVED = ("np", "erf", "workspace", "workspace_bytes", "stream", "launch")
_MACROS = re.compile(
    r"NAN|SNAN\w*|INFINITY|NULL|EOF|BUFSIZ|MAXFLOAT|errno|linux|unix|stdin|stdout|stderr|M_(E|PI|LN2|LN10|SQRT2)|"
    r"HUGE_VAL\w*|(U?INT\d*|U?L?LONG|CHAR|SHRT|SIZE|FLT|DBL|RAND|PATH|NAME|LINE)_(MIN|MAX)"
)


def name_problem(name: str) -> str | None:
    """Why a tensor, dimension or scalar cannot have this name, with a remedy."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", name):
        return "is not a valid name; use up to 64 ASCII letters, digits and underscores, and start with a letter"
    if keyword.iskeyword(name):
        return f"is a keyword of Python; rename it, for example to '{name}_'"
    if _CPP_KEYWORDS.fullmatch(name):
        return f"is a keyword of C++; rename it, for example to '{name}_'"
    if name in _RESERVED or _CUDA.fullmatch(name):
        return f"is reserved; rename it, for example to '{name.lstrip('_') or 'x'}_'"
    return None


def c_name(name: str) -> str:
    """The name as C++ can spell it: a well-known macro of the standard headers gets a suffix."""
    return f"{name}_arg" if _MACROS.fullmatch(name) else name
