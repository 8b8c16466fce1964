"""Finds the best few of a row by bisection on the bits of its keys, in a handful of passes over it."""

FLOAT_RANK = """\
    \"\"\"An integer in the order of a stable sort: zeros are equal, and NaN is the largest.\"\"\"
    bits = key.to({integer}, bitcast=True)
    return {flip}tl.where(key != key, {worst}, tl.where(bits < 0, -(bits & {worst}), bits))"""

INTEGER_RANK = "    return {flip}key.to({integer})"

RANKS = "    return tl.where(at < n, {rank}(tl.load(keys + at, at < n)), {worst})"

COUNT = """\
    counts = tl.zeros(({lanes},), {index})
    for start in range(0, n, {lanes}):
        at = start + tl.arange(0, {lanes})
        counts += (({ranks}(keys, at, n) <= bound) & (at < n)).to({index})
    return tl.sum(counts)"""

KTH = """\
    low, high = tl.min(ranks), tl.max(ranks)
    least = low
    while low < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        count = tl.sum((ranks <= middle).to(tl.int32))
        high = tl.where(count >= k, middle, high)
        low = tl.where(count == k, middle, tl.where(count < k, middle + 1, low))
    return tl.max(tl.where(ranks <= high, ranks, least))"""

THRESHOLD = """\
    \"\"\"A rank that the k best do not exceed, and how many keys do not.\"\"\"
    best = tl.full(({lanes},), {worst}, {integer})
    for start in range(0, n, {lanes}):
        best = tl.minimum(best, {ranks}(keys, start + tl.arange(0, {lanes}), n))
    # The k-th best of the lanes is never too low, and each key too many lets in one lane too many at most.
    high = tl.where(k <= {lanes}, {kth}(best, k), {worst})
    count = {count}(keys, n, high)
    if count > k:
        low = {kth}(best, tl.where(k <= {lanes}, tl.maximum(k - (count - k), 1), 1))
        while (low < high) & (count > k):
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            found = {count}(keys, n, middle)
            high, count = tl.where(found >= k, middle, high), tl.where(found >= k, found, count)
            low = tl.where(found >= k, low, middle + 1)
    return high, count"""

SELECT = """\
    bound, count = {threshold}(keys, n, k)
    better, tied, room = count * 0, count * 0, count * 0 + k
    if (count > k) & (bound > -{worst} - 1):
        room -= {count}(keys, n, bound - 1)
    for start in range(0, n, {lanes}):
        at = start + tl.arange(0, {lanes})
        rank = {ranks}(keys, at, n)
        # One scan counts both: better keys in the low half, and ties in the high half.
        flags = tl.where(at < n, (rank < bound).to(tl.int32) + ((rank == bound).to(tl.int32) << 16), 0)
        total = tl.sum(flags)
        if total != 0:
            before = tl.cumsum(flags, 0) - flags
            ties = tied + (before >> 16)
            place = better + (before & 65535) + tl.minimum(ties, room)
            tl.store(order + place, at, (flags == 1) | ((flags > 1) & (ties < room)))
            better += total & 65535
            tied += total >> 16"""

JUDGE = """\
    rank, _ = {threshold}(hopes, n, k)
    rank = {flip}rank
    kth = tl.where(rank < 0, -rank | (-{worst} - 1), rank).to(tl.float32, bitcast=True)
    edge = kth {away} tl.load(slack)
    return (edge != edge) | ({count}(hopes, n, {rank}(edge)) > room)"""
