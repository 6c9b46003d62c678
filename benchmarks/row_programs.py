"""Textbook programs of rows, products and broadcasts. Each takes a namespace, and then arrays."""


def softmax(m, x, axis=1):
    weights = m.exp(x - m.amax(x, axis=axis, keepdims=True))
    return weights / m.sum(weights, axis=axis, keepdims=True)


def layer_norm(m, x, gain):
    centred = x - m.mean(x, axis=1, keepdims=True)
    return gain * centred / m.sqrt(m.mean(centred * centred, axis=1, keepdims=True) + 1e-5) + 2


def log_sum_exp(m, x):
    top = m.amax(x, axis=1)
    return top + m.log(m.sum(m.exp(x - top[:, None]), axis=1))


def squared_distances(m, p, q):
    offset = p[:, None] - q[None]
    return m.sum(offset * offset, axis=2)


def nearest(m, p, q):
    """The assignment step of k-means."""
    return m.amin(squared_distances(m, p, q), axis=1)


def kernel_regression(m, p, q, values):
    """Nadaraya and Watson's estimate, with a Gaussian kernel."""
    weights = m.exp(-squared_distances(m, p, q))
    return m.sum(weights * values, axis=1) / m.sum(weights, axis=1)


def gravity(m, position, mass):
    offset = position[None] - position[:, None]
    squared = m.sum(offset * offset, axis=2) + 0.01
    pull = m.sum(offset * (mass / (squared * m.sqrt(squared)))[:, :, None], axis=1)
    return m.sum(pull * pull, axis=1) + 1e6


def potential_energy(m, position):
    return m.sum(1 / m.sqrt(squared_distances(m, position, position) + 0.01))


def shortest_paths(m, lengths):
    """One squaring of a matrix, with a minimum for the sum and a sum for the product."""
    return m.amin(lengths[:, :, None] + lengths[None], axis=1)


def perceptron(m, x, first, second):
    return softmax(m, m.tanh(x @ (first - 0.5)) @ second)


def attention(m, queries, keys, values):
    return softmax(m, queries @ keys.mT * 0.125, axis=2) @ values


def product(m, a, b):
    return m.sqrt(a @ b)


# Each with the shapes of its arrays.
PROGRAMS = {
    "layer_norm_16384x512": (layer_norm, (16_384, 512), 512),
    "layer_norm_200000x24": (layer_norm, (200_000, 24), 24),
    "log_sum_exp_2000x2000": (log_sum_exp, (2000, 2000)),
    "log_sum_exp_400000x10": (log_sum_exp, (400_000, 10)),
    "column_softmax_2000x2000": (lambda m, x: softmax(m, x, 0), (2000, 2000)),
    "distances_3": (squared_distances, (2000, 3), (2000, 3)),
    "distances_64": (squared_distances, (1000, 64), (1000, 64)),
    "nearest_2": (nearest, (200_000, 2), (16, 2)),
    "nearest_32": (nearest, (10_000, 32), (100, 32)),
    "kernel_regression": (kernel_regression, (3000, 2), (2000, 2), 2000),
    "gravity": (gravity, (3000, 3), 3000),
    "potential_energy": (potential_energy, (3000, 3)),
    "shortest_paths": (shortest_paths, (300, 300)),
    "perceptron_thin": (perceptron, (200_000, 8), (8, 32), (32, 10)),
    "perceptron_wide": (perceptron, (20_000, 128), (128, 128), (128, 10)),
    "attention": (attention, (32, 256, 32), (32, 256, 32), (32, 256, 32)),
    "product_4x4": (product, (100_000, 4, 4), (100_000, 4, 4)),
    "product_points": (product, (1_000_000, 3), (3, 3)),
    "product_filters": (product, (16, 27), (27, 100_000)),
    "product_square": (product, (1000, 1000), (1000, 1000)),
}
