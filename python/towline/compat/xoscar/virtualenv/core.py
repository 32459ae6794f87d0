"""xoscar's additions to the syntax of requirements.

`#system_NAME#` stands for NAME at the version that this interpreter has. A marker may use
`has_cuda`, `cuda_version`, `cuda_arch`, `has_npu`, and the caller's variables, each as `#name#` or
`name`.
"""

import ast
import importlib.metadata
import operator
import re
from typing import Any

from packaging.markers import Marker, default_environment
from packaging.requirements import Requirement
from packaging.version import Version

from . import platform

_SYSTEM = re.compile(r"^\s*#system_([^#;]+)#")
_STRING = r""""[^"]*"|'[^']*'"""
_PLATFORM = {
    "has_cuda": platform.check_cuda_available,
    "cuda_version": platform.get_cuda_version,
    "cuda_arch": platform.get_cuda_arch,
    "has_npu": platform.check_npu_available,
}
_COMPARISONS: dict[type, Any] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def is_url(requirement: str) -> bool:
    """Whether it is a bare URL, which has no name and no marker."""
    return re.match(r"https?://|(git|svn|hg|bzr)\+", requirement) is not None


def unpinned(requirement: str) -> str:
    """Replaces `#system_NAME#` with NAME."""
    return _SYSTEM.sub(r"\1", requirement)


def filter_requirements(requirements: list[str], **variables: Any) -> list[str]:
    """The requirements whose markers hold, in the standard syntax and without their markers."""
    chosen = []
    for text in requirements:
        requirement, _, marker = text.partition(";")
        if is_url(text):
            chosen.append(text)
        elif not marker.strip() or _holds(marker.strip(), variables):
            chosen.append(str(Requirement(_SYSTEM.sub(_pinned, requirement).strip())))
    return chosen


def _pinned(match: re.Match[str]) -> str:
    """A local version such as "+cpu" is left out, since few indexes have it."""
    try:
        return f"{match[1]}=={importlib.metadata.version(match[1]).partition('+')[0]}"
    except importlib.metadata.PackageNotFoundError:
        return match[1]


def _holds(marker: str, variables: dict[str, Any]) -> bool:
    def without_hashes(match: re.Match[str]) -> str:
        if match[1] and match[1] not in variables:
            raise ValueError(f"the marker {marker!r} needs a variable: pass {match[1]}=")
        return match[1] or match[0]

    expression = re.sub(rf"{_STRING}|#(\w+)#", without_hashes, marker)
    names = set(re.findall(r"\w+", re.sub(_STRING, "", expression)))
    standard = default_environment()
    if names <= {*standard, "and", "or", "not", "in"} and names & standard.keys():
        return Marker(expression).evaluate()
    facts = {name: find() for name, find in _PLATFORM.items() if name in names}
    tree = ast.parse(expression, mode="eval").body
    return bool(_evaluate(tree, {**standard, **facts, **variables}))


def _evaluate(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return _comparable(value)
        case ast.Name(name):
            return _comparable(names.get(name))
        case ast.UnaryOp(ast.Not(), operand):
            return not _evaluate(operand, names)
        case ast.BoolOp(kind, parts):
            combine = all if isinstance(kind, ast.And) else any
            return combine(_evaluate(part, names) for part in parts)
        case ast.Compare(first, kinds, rest) if all(type(kind) in _COMPARISONS for kind in kinds):
            values = [_evaluate(each, names) for each in (first, *rest)]
            return all(map(_compare, kinds, values, values[1:]))
    raise ValueError(f"a marker has only comparisons, and, or and not, unlike {ast.unparse(node)}")


def _compare(kind: ast.cmpop, left: Any, right: Any) -> bool:
    """A fact that is None, such as `cuda_version` without CUDA, is neither less nor greater."""
    if (left is None or right is None) and not isinstance(kind, ast.Eq | ast.NotEq):
        return False
    return bool(_COMPARISONS[type(kind)](left, right))


def _comparable(value: Any) -> Any:
    """Makes "12.10" greater than "12.9", "sm_100" greater than "sm_90", and "true" true."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\d+(\.\d+)+", value):
        return Version(value)
    if re.fullmatch(r"sm_\d+", value):
        return int(value.removeprefix("sm_"))
    return {"true": True, "false": False}.get(value.lower(), value)
