"""Approximate Cholesky factorization of a graph Laplacian plus a diagonal, in Numba.

Eliminating a vertex joins its neighbors in a clique, which is replaced by a random tree with the same expectation. No
step cancels, so the factor preconditions equally well whatever the range of the edges' weights.
"""

import numpy as np

from downslope.linalg.kernels.compiling import kernel
from downslope.linalg.kernels.lanes import LANES, load, plus, store
from downslope.linalg.matrices import Array

# Where each vertex's column begins; its later neighbors; their weights over the pivot; and the pivots.
LaplacianFactor = tuple[Array, Array, Array, Array]


@kernel
def factorize_laplacian(sources: Array, targets: Array, weights: Array, diagonal: Array) -> LaplacianFactor:
    """Eliminate the vertices in order. Each edge has `sources < targets`. It overwrites all but `sources`."""
    vertex_count, seed = len(diagonal), 1
    heads, next_edges = np.full(vertex_count, -1), np.empty(len(sources), np.intp)
    for edge in range(len(sources)):
        next_edges[edge], heads[sources[edge]] = heads[sources[edge]], edge
    starts, neighbors, fractions = np.zeros(vertex_count + 1, np.intp), np.empty(0, np.intp), np.empty(0)
    edge_to, incident = np.full(vertex_count, -1), np.empty(vertex_count, np.intp)
    for vertex in range(vertex_count):
        degree, edge = 0, heads[vertex]
        while edge >= 0:  # each edge is in one list, and parallel edges merge
            if edge_to[targets[edge]] < 0:
                edge_to[targets[edge]], incident[degree] = edge, edge
                degree += 1
            else:
                weights[edge_to[targets[edge]]] += weights[edge]
            edge = next_edges[edge]
        start, stop = starts[vertex], starts[vertex] + degree
        if stop > len(neighbors):
            neighbors, fractions = np.append(neighbors, np.empty(stop, np.intp)), np.append(fractions, np.empty(stop))
        edges = incident[:degree][np.argsort(weights[incident[:degree]])]
        cumulative = np.cumsum(weights[edges])
        pivot = diagonal[vertex] + (cumulative[-1] if degree else 0.0)
        for index in range(degree):
            neighbor, fraction = targets[edges[index]], weights[edges[index]] / pivot
            neighbors[start + index], fractions[start + index], edge_to[neighbor] = neighbor, fraction, -1
            diagonal[neighbor] += fraction * diagonal[vertex]
        for index in range(degree - 1):  # join each neighbor to a heavier one, drawn in proportion to its weight
            seed, remainder = seed * 48271 % 2147483647, cumulative[-1] - cumulative[index]
            drawn = np.searchsorted(cumulative, cumulative[index] + remainder * seed / 2147483647)
            first, second = neighbors[start + index], neighbors[start + min(max(drawn, index + 1), degree - 1)]
            edge = edges[index]
            targets[edge], weights[edge] = max(first, second), fractions[start + index] * remainder
            next_edges[edge], heads[min(first, second)] = heads[min(first, second)], edge
        starts[vertex + 1], diagonal[vertex] = stop, pivot
    return starts, neighbors, fractions, diagonal


@kernel
def solve_laplacian(factor: LaplacianFactor, values: Array) -> None:
    """In place, on right-hand sides of shape (vertices, LANES)."""
    starts, neighbors, fractions, pivots = factor
    zero = load(np.zeros((1, LANES)), 0)
    for vertex in range(len(pivots)):
        value = load(values, vertex)
        for index in range(starts[vertex], starts[vertex + 1]):
            store(values, neighbors[index], plus(load(values, neighbors[index]), fractions[index], value))
    for vertex in range(len(pivots) - 1, -1, -1):
        value = plus(zero, 1 / pivots[vertex], load(values, vertex))
        for index in range(starts[vertex], starts[vertex + 1]):
            value = plus(value, fractions[index], load(values, neighbors[index]))
        store(values, vertex, value)
