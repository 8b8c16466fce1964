"""The best few of a row, in C: a heap of positions, whose root is the worst so far."""

FLOAT_RANK = """\
// An integer in the order of a stable sort: zeros are equal, and NaN is the largest.
INLINE {integer} $({key} key) {{
    const {integer} size = {bits}(key) & INT{width}_MAX;
    return {flip}(key != key ? INT{width}_MAX : key < 0 ? -size : size);
}}"""

INTEGER_RANK = "INLINE {integer} $({key} key) {{ return {flip}({integer})key; }}"

IS_WORSE = """\
// Without keys, the later position counts as worse.
INLINE bool $(const {key} *keys, {index} a, {index} b) {{
    return keys && {rank}(keys[a]) != {rank}(keys[b]) ? {rank}(keys[a]) > {rank}(keys[b]) : a > b;
}}"""

SINK = """\
static void $(const {key} *keys, {index} *heap, int64_t size, int64_t at, {index} position) {{
    for (int64_t child; (child = 2 * at + 1) < size; at = child) {{
        child += child + 1 < size && {is_worse}(keys, heap[child + 1], heap[child]);
        if (!{is_worse}(keys, heap[child], position)) break;
        heap[at] = heap[child];
    }}
    heap[at] = position;
}}"""

BEST = """\
// The positions of the k best of n keys, ordered by `order_keys`.
static void $(const {key} *keys, const {key} *order_keys, {index} *heap, int64_t n, int64_t k) {{
    for (int64_t at = k - 1; at >= 0; at--) {sink}(keys, heap, k, at, at);
    {integer} worst = {rank}(keys[heap[0]]);
    for (int64_t at = k; at < n; at++) {{
        if ({rank}(keys[at]) >= worst) continue;
        {sink}(keys, heap, k, 0, at);
        worst = {rank}(keys[heap[0]]);
    }}
    for (int64_t at = k / 2 - 1; at >= 0; at--) {sink}(order_keys, heap, k, at, heap[at]);
    for (int64_t size = k - 1; size > 0; size--) {{
        const {index} last = heap[size];
        heap[size] = heap[0];
        {sink}(order_keys, heap, size, 0, last);
    }}
}}"""
