"""Nested dicts, lists and tuples, seen as a list of leaves with the keys that lead to each."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeAlias

from autograd.tracer import getval

Path: TypeAlias = tuple[Hashable, ...]


def keys_of(tree: Any) -> list[Hashable] | None:
    """A container's keys or positions, and None for a leaf. Sees through autograd's boxes."""
    plain = getval(tree)
    if isinstance(plain, Mapping):
        return list(plain)
    return list(range(len(plain))) if isinstance(plain, list | tuple) else None


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    keys = keys_of(tree)
    if keys is None:
        yield path, tree
    for key in keys or ():
        yield from leaves(tree[key], (*path, key))


def map_leaves(change: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """New containers of the same kinds, with `change(path, leaf)` for each leaf."""
    keys = keys_of(tree)
    if keys is None:
        return change(path, tree)
    items = [map_leaves(change, tree[key], (*path, key)) for key in keys]
    if isinstance(tree, Mapping):
        kind = OrderedDict if isinstance(tree, OrderedDict) else dict
        return kind(zip(keys, items, strict=True))
    if hasattr(tree, "_fields"):  # a NamedTuple
        return type(tree)(*items)
    return items if isinstance(tree, list) else tuple(items)


def path_name(path: Path) -> str:
    """(0, "weight") → args[0]['weight']"""
    return "args" + "".join(f"[{key!r}]" for key in path)
