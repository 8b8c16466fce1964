"""A search for formulas on which `fuse` is far behind dense torch, or breaks a promise.

These kinds are known to run at under half of the peer's speed. All but the last are on a GPU.

- Gradients of a float32 `cdist` in hundreds of dimensions (seeds 1022, 3039, 3067). They take the guard's
  route, whose tiles are narrow for so many columns.
- Gradients of MaxSim over a few tokens (2029, 3070, 3084). The backward pass multiplies three times: for the
  maxima, for their ties and for the weights.
- Gradients of attention on a wide `cdist` of halves (1072). Its strips are float32, and take two passes.
- Several passes over costly float64 pairs (70). Each computes the pairs again.
- On a CPU, gradients of a `gelu` layer on each pair (3027). Each of three sums computes the layer again.

On a CPU, seed 3055's gradient to a bfloat16 temperature is just outside the promise. It lies at the middle of
two bfloat16 numbers, and rounds the other way than dense torch's.
"""
