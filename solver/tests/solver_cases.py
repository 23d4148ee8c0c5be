"""Seeded problems, and a brute-force oracle that shares no code with the solver."""

import itertools
import math

import highspy
import numpy as np

from autoshard_solver import Problem


def small(seed):
    """A problem that uses every feature, small enough to enumerate."""
    rng = np.random.default_rng(seed)
    problem = Problem()
    seconds, size = 10.0 ** rng.integers(-8, 3), 10.0 ** rng.integers(0, 11)

    def costs(*shape):
        table = rng.integers(0, 3, shape) * 1.0 if seed % 4 == 0 else rng.random(shape)
        return np.where(rng.random(shape) < 0.06, np.inf, table * seconds)

    def usage(*shape):
        return {limit: rng.integers(-2, 9, shape) * size for limit in limits if rng.random() < 0.4}

    limits = [problem.add_limit(f"hard {k}", rng.integers(2, 25) * size) for k in range(rng.integers(0, 4))]
    if rng.random() < 0.5:
        limits.append(problem.add_limit("soft", rng.integers(0, 9) * size, 0.2 * seconds / size))
    counts = rng.integers(1, 5, rng.integers(0, 6))
    for count in counts:
        node = problem.add_node(costs(count))
        for limit, amounts in [*usage(count).items(), *usage(count).items()]:
            problem.add_usage(limit, node, amounts)
    for _ in range(2 * len(counts)):
        u, v = rng.integers(0, len(counts), 2)
        shape = rng.integers(1, 5, 2)
        rows, columns = rng.integers(0, shape[0], counts[u]), rng.integers(0, shape[1], counts[v])
        problem.add_edge(u, v, rows, columns, costs(*shape), usage(*shape) if rng.random() < 0.4 else None)
    shares = []
    for _ in range(rng.integers(0, 3)):
        node = int(rng.integers(len(counts))) if len(counts) and rng.random() < 0.8 else None
        count = 1 if node is None else counts[node]
        steps = [None, None, None, 1, 3][rng.integers(5)]
        pair = [problem.add_share(node, costs(count) - 0.1 * seconds, usage(count), steps) for _ in range(2)]
        problem.add_cover(pair, rng.choice(shares) if shares and rng.random() < 0.7 else None)
        shares += pair
    if shares and rng.random() < 0.4:
        problem.add_cover(rng.choice(shares, 2).tolist(), rng.choice(shares) if rng.random() < 0.5 else None)
    return problem


def ladder(seed, length=60, axes=2, noise=0.0, tightness=0.3, edge_cost=1e-3):
    """A forward chain, a backward chain and rungs, with a parameter knapsack, a memory limit and overlap."""
    rng = np.random.default_rng(seed)
    problem = Problem()
    stored, memory = problem.add_limit("parameters", 0), problem.add_limit("memory", 0)
    overlap = problem.add_limit("overlap", 0, 1.0)
    kinds = np.array(list(itertools.product(range(4), repeat=axes)))  # Per axis: replicated, two shardings, pending.
    step = np.array([[0, 0, 0, 0], [1, 0, 0.5, 1], [1, 0.5, 0, 1], [2, 1, 1, 0]])
    moves = (step[kinds[:, None], kinds[None]] * np.linspace(1, 3, axes)).sum(axis=2)
    held = 0.25 ** ((kinds == 1) | (kinds == 2)).sum(axis=1)
    rules = {}

    def operator():
        count = rng.integers(4, 7)
        picks = np.array(list(itertools.product(range(count), repeat=axes)))
        ports = np.concatenate([np.zeros((3, 1), int), np.ones((3, 1), int), rng.integers(0, 4, (3, count - 2))], 1)
        ports[:, 1] = rng.integers(1, 3, 3)
        costs = 10 ** rng.uniform(-4, -2) * 0.25 ** (picks > 0).sum(axis=1)
        node = problem.add_node(noise * rng.random(len(picks)) if noise else costs)
        problem.add_usage(overlap, node, -0.1 * costs)
        rules[node] = ports[:, picks] @ 4 ** np.arange(axes)[::-1]
        return node

    def connect(u, v, port, hidden=False):
        sources, rows = np.unique(rules[u][0], return_inverse=True)
        targets, columns = np.unique(rules[v][port], return_inverse=True)
        costs = moves[np.ix_(sources, targets)] * edge_cost * rng.uniform(0.1, 1)
        costs = 0.1 * noise * rng.random(costs.shape) if noise else costs
        problem.add_edge(u, v, rows, columns, costs * (0.2 if hidden else 1), {overlap: costs} if hidden else None)

    forward, backward = [operator() for _ in range(length)], [operator() for _ in range(length)]
    totals, recompute = {stored: 0.0, memory: 0.0}, None
    for index, (ahead, behind) in enumerate(zip(forward, backward, strict=True)):
        connect(forward[index - 1], ahead, 1)
        connect(behind, backward[index - 1], 1)
        connect(ahead, behind, 2)
        if index % 3 == 0:
            weight, size = problem.add_node(np.where((kinds == 3).any(axis=1), np.inf, 0)), rng.integers(1, 60) * 2**24
            rules[weight] = np.tile(np.arange(len(kinds)), (3, 1))
            connect(weight, ahead, 2, hidden=True)
            connect(behind, weight, 1, hidden=True)
            for limit in stored, memory:
                problem.add_usage(limit, weight, size * held)
                totals[limit] += size
        size = rng.integers(1, 20) * 2**24
        totals[memory] += size
        save = problem.add_share(ahead, np.zeros(len(rules[ahead][0])), {memory: size * held[rules[ahead][0]]})
        again = problem.add_share(ahead, problem.nodes[ahead].costs)
        problem.add_cover([save, again], recompute if index % 2 else None)
        recompute = again
    for limit, total in totals.items():
        problem.limits[limit] = problem.limits[limit]._replace(bound=total * (0.25**axes * (1 + 3 * tightness)))
    return problem


def recomputation(seed, count=300, budget=0.4):
    """No nodes: stepped shares that save or recompute each value, under one memory limit."""
    rng = np.random.default_rng(seed)
    problem = Problem()
    sizes = rng.integers(1, 9, count) * 2.0 ** rng.integers(10, 28, count)
    memory = problem.add_limit("memory", budget * sizes.sum())
    pairs = []
    for size in sizes:
        steps = 32 if len(pairs) % 100 < 70 else 1
        save = problem.add_share(None, [0], {memory: [size]}, steps)
        again = problem.add_share(None, [size * 10 ** rng.uniform(-12, -10)], steps=steps)
        for back in rng.integers(1, 6, 2):
            if back <= len(pairs):
                problem.add_cover(pairs[-back], again)
        if rng.random() < 0.5:
            problem.add_cover([save, again])
        pairs.append([save, again])
    return problem


def totals(problem, choices, shares):
    """The cost, without overflow, and the usage of a point."""
    items = [(node, choice, 1) for node, choice in zip(problem.nodes, choices, strict=True)]
    items += [(edge, (edge.rows[choices[edge.u]], edge.columns[choices[edge.v]]), 1) for edge in problem.edges]
    items += [
        (s, 0 if s.node is None else choices[s.node], f) for s, f in zip(problem.shares, shares, strict=True) if f
    ]
    usage = [
        math.fsum(f * item.usage[limit][index] for item, index, f in items if limit in item.usage)
        for limit in range(len(problem.limits))
    ]
    return math.fsum(f * item.costs[index] for item, index, f in items), usage


def _best_shares(problem, choices, usage, limits):
    """The least cost of the shares and the overflow, once the choices are fixed."""
    at = [0 if share.node is None else choices[share.node] for share in problem.shares]
    costs = [share.costs[index] for share, index in zip(problem.shares, at, strict=True)]
    unit = max((abs(cost) for cost in costs if cost < math.inf), default=0) or 1e-6
    highs = highspy.Highs()
    for option, value in {"output_flag": False, "mip_rel_gap": 0.0, "mip_abs_gap": 0.0, "threads": 1}.items():
        highs.setOptionValue(option, value)
    highs.setOptionValue("mip_heuristic_run_feasibility_jump", False)
    shares = []
    for share, cost in zip(problem.shares, costs, strict=True):
        steps, add = share.steps or 1, highs.addIntegral if share.steps else highs.addVariable
        shares.append((add(0, steps, cost / steps / unit) if cost < math.inf else add(0, 0, 0)) * (1 / steps))
    for members, at_least in problem.covers:
        highs.addConstr(sum(shares[member] for member in members) >= (1 if at_least is None else shares[at_least]))
    for limit in limits:
        _, bound, price = problem.limits[limit]
        amounts = [s.usage[limit][i] if limit in s.usage else 0 for s, i in zip(problem.shares, at, strict=True)]
        size = max(map(abs, [*amounts, bound, usage[limit]])) or 1
        over = highs.addVariable(0, 0 if price is None else math.inf, (price or 0) * size / unit)
        total = sum(amount / size * share for amount, share in zip(amounts, shares, strict=True))
        highs.addConstr(total - over <= (bound - usage[limit]) / size)
    highs.run()
    return highs.getObjectiveValue() * unit if highs.getModelStatus() == highspy.HighsModelStatus.kOptimal else math.inf


def brute_force(problem, allowed=None):
    """The optimum and its choices, or inf."""
    limits = range(len(problem.limits))
    options = [np.flatnonzero((allowed or {}).get(n, np.ones(len(node.costs)))) for n, node in enumerate(problem.nodes)]
    rebate = sum(min(0, share.costs.min()) for share in problem.shares)
    points = [(*totals(problem, c, [0] * len(problem.shares)), c) for c in itertools.product(*options)]
    best = math.inf, None
    for cost, usage, choices in sorted(points):
        if cost + rebate >= best[0]:
            break
        if problem.shares:
            cost += _best_shares(problem, choices, usage, limits)
        else:
            for limit in limits:
                _, bound, price = problem.limits[limit]
                cost += (math.inf if price is None else price) * (usage[limit] - bound) if usage[limit] > bound else 0
        if cost < best[0]:
            best = cost, choices
    return best


def check(problem, solution):
    """Assert that a solution is feasible, and that it reports its own cost and usage."""
    cost, usage = totals(problem, solution.choices, solution.shares)
    assert solution.usage == usage
    for (_, bound, price), total in zip(problem.limits, usage, strict=True):
        assert price is not None or total <= bound
        cost += (price or 0) * max(0, total - bound)
    assert math.isfinite(cost)
    assert math.isclose(solution.objective, cost, rel_tol=1e-9)
    for share, fraction in zip(problem.shares, solution.shares, strict=True):
        assert 0 <= fraction <= 1
        assert share.steps is None or fraction == round(fraction * share.steps) / share.steps
    for members, at_least in problem.covers:
        needed = 1 if at_least is None else solution.shares[at_least]
        assert sum(solution.shares[member] for member in members) >= needed - 1e-6
