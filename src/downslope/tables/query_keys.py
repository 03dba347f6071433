"""Whether the keys of a sort, a join or `unique` inside a Polars query are unique.

A later projection can drop those keys, and a LazyFrame does not expose its inputs. Its serialized form does: a header,
then a MessagePack map whose `root` refers to one entry of `dsl_plans`. Changing `root` gives a subquery.
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal

import polars as pl
from msgspec import Raw, msgpack

KeyRole = Literal["sort", "left", "right", "distinct"]

_ROOT_FIELD = b"\xa4root"  # follows the one-byte map marker
_UNEXPANDED_NODES = {"PipeWithSchema", "Resolver"}  # these can hide a sort or a join
_SQL_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|--.*|/\*(?s:.*?)\*/""")
_SQL_ORDER_BY = re.compile(r"(?is)\border\s+by\b(.+?)(?:\b(?:limit|offset|fetch)\b|;|\Z)")
_SQL_DIRECTION = re.compile(r"(?i)(\s+(asc|desc))?(\s+nulls\s+(first|last))?\s*\Z")


def has_unique_keys(query: pl.LazyFrame, role: KeyRole, key_names: list[str]) -> bool:
    """Evaluate the keys of every operation with this `role` and `key_names`. False if that is impossible."""
    try:
        serialized = query.serialize()
        header_size = serialized.index(_ROOT_FIELD) - 1
        plan = msgpack.decode(memoryview(serialized)[header_size:], type=dict[str, Raw])

        def load_subquery(root: Any) -> pl.LazyFrame:
            subplan = serialized[:header_size] + msgpack.encode(plan | {"root": root})
            return pl.LazyFrame.deserialize(io.BytesIO(subplan))

        results = []
        for kind, fields in _walk_nodes(msgpack.decode(plan["dsl_plans"])):
            if kind in _UNEXPANDED_NODES:
                return False
            if kind == "SQL":
                results += _check_sql(fields, role, load_subquery)
            elif found := _get_keyed_input(kind, fields, role):
                keys = [pl.Expr.deserialize(io.BytesIO(msgpack.encode(key))) for key in found[1]]
                results += _check_keys(load_subquery(found[0]), keys, key_names)
    except Exception:  # the format can change between versions, and a Python function may not be serializable
        return False
    return bool(results) and all(results)


def _walk_nodes(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each plan node as (kind, fields). The inputs of a concatenation are nested inside it."""
    for entry in value:
        for kind, fields in (entry.get("value", entry) or {}).items():
            yield kind, fields
            yield from _walk_nodes(fields["inputs"] if kind in ("Union", "HConcat") else ())


def _get_keyed_input(kind: str, fields: Any, role: KeyRole) -> tuple[Any, list[Any]] | None:
    if kind == "Sort" and role == "sort":
        return fields["input"], fields["by_column"]
    if kind == "Distinct" and role == "distinct":
        return fields["input"], fields["options"]["subset"] or []
    if kind == "Join" and role in ("left", "right") and "Equi" in fields["condition"]:
        return fields[f"input_{role}"], fields["condition"]["Equi"][f"{role}_on"]
    return None


def _check_keys(rows: pl.LazyFrame, keys: list[pl.Expr], key_names: list[str]) -> list[bool]:
    """Return no result if the keys have other names. A selector or a pattern expands to several."""
    names = [name for key in keys for name in rows.select(key).collect_schema()]
    return [_are_unique(rows, keys)] if names == key_names else []


def _are_unique(rows: pl.LazyFrame, keys: list[pl.Expr]) -> bool:
    combined = pl.struct(pl.struct(key).alias(str(index)) for index, key in enumerate(keys))
    return not rows.select(combined.is_duplicated().any()).collect().item()


def _check_sql(fields: Any, role: KeyRole, load_subquery: Callable[[Any], pl.LazyFrame]) -> list[bool]:
    """SQL is serialized as text. Only the ORDER BY of the outermost SELECT can be evaluated."""
    text = fields["query"]
    unquoted = _SQL_QUOTED.sub(lambda match: "~" * len(match[0]), text)
    if role != "sort":
        return [False] if re.search(r"(?i)\b(join|distinct|union|except|intersect)\b|\(\s*select", unquoted) else []
    sort_count = len(re.findall(r"(?i)\border\s+by\b", unquoted))
    sort_count -= len(re.findall(r"(?i)\bover\s*\([^()]*\border\s+by\b", unquoted))
    outermost = _mask_parentheses(unquoted)
    clause, select = _SQL_ORDER_BY.search(outermost), re.search(r"(?i)\bselect\b", outermost)
    if sort_count != 1 or not (clause and select):
        return [False] if sort_count else []
    context = pl.SQLContext({name: load_subquery(root) for name, root in fields["relations"]})
    output = context.execute(unsorted := text[: clause.start()], eager=False)
    items = re.compile(r"[^,]+").finditer(outermost, *clause.span(1))
    keys = [_SQL_DIRECTION.sub("", text[slice(*item.span())]).strip() for item in items]
    # A key can refer to the output's columns or the input's, and must be unique in each reading that is valid.
    results = []
    with suppress(pl.exceptions.PolarsError):
        expressions = [pl.nth(int(key) - 1) if key.isdecimal() else pl.sql_expr(key) for key in keys]
        results.append(_are_unique(output, expressions))
    if not any(map(str.isdecimal, keys)):
        with suppress(pl.exceptions.PolarsError):
            added = "".join(f" {key} AS __sort_key_{index}," for index, key in enumerate(keys))
            extended = context.execute(unsorted[: select.end()] + added + unsorted[select.end() :], eager=False)
            results.append(_are_unique(extended, [pl.col("^__sort_key_.*$")]))
    return results or [False]


def _mask_parentheses(text: str) -> str:
    """Replace parentheses and their contents with tildes, so that indices stay valid."""
    characters, depth = [], 0
    for character in text:
        depth += character == "("
        characters.append("~" if depth else character)
        depth -= character == ")"
    return "".join(characters)
