import torch


def assert_close(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_with_gradients(actual, expected, inputs, tolerance=1e-10):
    """An input that a result does not use has a gradient of zero."""
    assert_close(actual, expected, tolerance)
    weights = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(x, list(inputs), weights, retain_graph=True, materialize_grads=True)
        for x in (actual, expected)
    ]
    assert_close(*gradients, tolerance)
