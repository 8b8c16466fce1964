"""The matrix schedule: distances, and products that are compared, on the tensor cores under a guard.

It takes inner sums of products, squared distances with any weights, outer sums against a table, and outer
sums of differences, as in a kernel sum's gradients. Any elementwise formula may lie around them.

|x|² + |y|² - 2x·y cancels for points that are close to each other and far from the centre. So a kernel also
estimates each row's error, as that of each product times the formula's slope there. A row stands if:

| Result                | Condition                                                                        |
|-----------------------|----------------------------------------------------------------------------------|
| A sum                 | Its terms' errors are within the tolerance of their magnitudes, and what the     |
|                       | formula then does with the sum does not magnify them.                            |
| A count, `any`, `all` | No comparison is close enough to flip.                                           |
| `nonzero`             | Always, since the direct formula settles each pair that is in doubt.             |
| `min`, `argmin`       | The winner's direct value beats the lower bound of every other term.             |
| `topk`                | The groups that are searched again include all that could hold a winner.         |
| A stored distance     | It is right to 2.4e-4 of itself, or to 5e-7 if the call's later kernels read it. |

The other rows are listed on the device and computed again directly, whole or in parts, with no wait.

- Tensor cores round toward zero as they add. So the small products of pieces come first, and long sums are
  added up outside them, 64 terms at a time. The estimates use errors that were measured on an H200, and are
  doubled on other generations.
- Beyond 256 columns, the weights of an outer sum are stored for a strip of rows, so that the inner product
  is not repeated for every tile of columns.
- A row's states stay in the four threads that hold its products until the loop ends, since to reduce across
  them at every step costs half as much again.
- Hopper's tensor cores read their operands from shared memory. Those of Ampere, Ada and RTX 50 cards read
  registers, so their tiles have half the terms. A B200's tiles are bounded by its tensor memory.
"""
