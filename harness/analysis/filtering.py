"""`--where` conditions. DataFrame.query can call functions, so a few kinds of syntax are interpreted here instead."""

import ast
import operator
from collections.abc import Callable
from typing import Any

import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from harness.analysis.pooling import parse_settings
from harness.analysis.quality import fidelity_word
from harness.config import DTYPE_ALIASES
from harness.errors import BadInput, suggest

_EXAMPLE = "Write a condition such as \"tpot_ms < 50 and backend in ['hf', 'bigdl']\"."
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def matches(rows: pd.DataFrame, condition: str) -> pd.Series:
    """Whether each row meets the condition."""
    try:
        return _test(ast.parse(condition.strip(), mode="eval").body, rows)
    except BadInput:
        raise
    except (SyntaxError, TypeError, ValueError, ArithmeticError, RecursionError, MemoryError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else str(error)
        raise BadInput(f"--where {condition!r:.200} cannot be used: {cause}.\n{_EXAMPLE}") from None


def column_or_setting(rows: pd.DataFrame, name: str) -> pd.Series:
    if name in rows:
        return rows[name]
    if name == "fidelity":
        scores = rows[["kl", "kl_max"]].to_numpy(dtype=object, na_value=None)
        return pd.Series([fidelity_word(*pair) for pair in scores], index=rows.index)
    configs = [parse_settings(text) for text in rows["config"].fillna("")]
    if not any(name in config for config in configs):
        known = {*rows, "fidelity", *configs[-1]}
        raise BadInput(f"{name} is neither a column nor a config key. (Text needs quotes.)\n{suggest(name, known)}")
    return pd.Series([config.get(name) for config in configs], index=rows.index)


def _test(node: ast.expr, rows: pd.DataFrame) -> pd.Series:
    match node:
        case ast.BoolOp(op=joiner, values=parts):
            results = pd.concat([_test(part, rows) for part in parts], axis=1)
            return results.all(axis=1) if isinstance(joiner, ast.And) else results.any(axis=1)
        case ast.UnaryOp(op=ast.Not(), operand=part):
            return ~_test(part, rows)
        case ast.Compare(left=first, ops=signs, comparators=others):
            sides = [_value(side, rows) for side in (first, *others)]
            results = pd.concat(list(map(_compare, sides, signs, sides[1:])), axis=1)
            return results.all(axis=1)
    value = _value(node, rows)
    if not is_bool_dtype(value):
        raise TypeError(f"{ast.unparse(node)} is not true or false")
    return value


def _compare(left: Any, sign: ast.cmpop, right: Any) -> pd.Series:
    if not isinstance(left, pd.Series) and not isinstance(right, pd.Series):
        raise TypeError("a comparison must name a column")
    if isinstance(sign, ast.In | ast.NotIn):
        if isinstance(left, str):
            found = right.str.contains(left, regex=False, na=False) if right.dtype == "str" else None
        else:
            found = left.isin(_spelt_out(left, right)) if isinstance(right, list) else None
        if found is None:
            raise TypeError("`in` takes a column and a list, or a text and a column of text")
        return found if isinstance(sign, ast.In) else ~found
    if right is None and isinstance(sign, ast.Eq | ast.Is | ast.NotEq | ast.IsNot):
        return left.isna() if isinstance(sign, ast.Eq | ast.Is) else left.notna()
    if type(sign) not in _COMPARISONS:
        raise TypeError("`is` takes None")
    return _COMPARISONS[type(sign)](left, _spelt_out(left, [right])[0])


def _spelt_out(column: Any, values: list[Any]) -> list[Any]:
    if getattr(column, "name", None) not in ("dtype", "compute_dtype"):
        return values
    return [DTYPE_ALIASES.get(value, value) if isinstance(value, str) else value for value in values]


def _value(node: ast.expr, rows: pd.DataFrame) -> Any:
    match node:
        case ast.Name(id="true" | "false" | "null" as word):
            return {"true": True, "false": False, "null": None}[word]
        case ast.Name() | ast.Attribute():
            return column_or_setting(rows, ast.unparse(node))
        case ast.Constant(value=constant):
            return constant
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item, rows) for item in items]
        case ast.UnaryOp(op=ast.USub(), operand=part):
            return -_number(part, rows)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _ARITHMETIC:
            return _ARITHMETIC[type(sign)](_number(left, rows), _number(right, rows))
    raise TypeError(f"{ast.unparse(node):.60} is not a column, a value or simple arithmetic")


def _number(node: ast.expr, rows: pd.DataFrame) -> Any:
    value = _value(node, rows)
    if not (isinstance(value, int | float) or (isinstance(value, pd.Series) and is_numeric_dtype(value))):
        raise TypeError(f"{ast.unparse(node):.60} is not a number")
    return value
