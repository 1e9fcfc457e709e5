"""Telling MySQL which index a search needs."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from .schema import by_index

# For each set of filters, the index that has those columns and then the id.
_INDEXES = {
    frozenset(columns.split()): index
    for columns, index in {
        "status": "status",
        "name": "name",
        "owner": "owned",
        "name status": "name_status",
        "owner status": "owned_status",
        "owner name status": "owned_name",
    }.items()
}


def search_index(query: "sa.Select[Any]", filters: Iterable[str]) -> "sa.Select[Any]":
    """Left alone, MySQL intersects two indexes and sorts every match, to return the first few."""
    index = _INDEXES.get(frozenset(filters))
    return query if index is None else by_index(query, index)
