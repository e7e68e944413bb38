"""Greedy bipartite matching and connected components."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np


def match_greedily(similarities: np.ndarray, min_similarity: float) -> list[tuple[int, int]]:
    """Return (row, column) pairs by descending similarity, using each index at most once."""
    rows, columns = np.nonzero(similarities >= min_similarity)
    order = np.argsort(-similarities[rows, columns], kind="stable")
    matches: dict[int, int] = {}
    matched_columns = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in matches and column not in matched_columns:
            matches[row] = column
            matched_columns.add(column)
    return list(matches.items())


def find_connected_components(node_count: int, edges: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Return the connected components of an undirected graph, as sorted lists of node indices."""
    parents = list(range(node_count))

    def find_root(node: int) -> int:
        while parents[node] != node:
            parents[node] = node = parents[parents[node]]
        return node

    for first, second in edges:
        parents[find_root(first)] = find_root(second)
    components = defaultdict(list)
    for node in range(node_count):
        components[find_root(node)].append(node)
    return list(components.values())
