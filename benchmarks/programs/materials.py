"""Shades a sphere with 24 materials behind a `switch`, and differentiates by their parameters.

A step returns the loss, and the sums of the magnitudes of its two gradients.
"""

import numpy as np

from .scene import ball_image, camera_rays, image_side

COUNT, PATCHES = 24, 13
LIGHT = (0.48, 0.6, 0.64)


def build(dr, T, scale=1.0):
    Float, UInt32, Array3f = T.Float, T.UInt32, T.Array3f
    side, random = image_side(512, scale), np.random.default_rng(0)
    colours = Float(random.uniform(0.2, 0.9, 3 * COUNT).astype(np.float32))
    roughnesses = Float(random.uniform(0.2, 0.7, COUNT).astype(np.float32))
    target = Array3f(ball_image(side))

    def material(number):
        """A diffuse part, and a lobe of one of three kinds."""

        def shade(normal, view):
            colour = dr.gather(Array3f, colours, UInt32(number))
            rough = dr.gather(Float, roughnesses, UInt32(number))
            cosine = dr.maximum(dr.dot(normal, Array3f(*LIGHT)), 0)
            halfway = dr.maximum(dr.dot(normal, dr.normalize(view + Array3f(*LIGHT))), 1e-3)
            if number % 3 == 0:
                lobe = dr.exp((halfway - 1) / (rough * rough))
            elif number % 3 == 1:
                lobe = dr.square(rough / (halfway * halfway * (rough * rough - 1) + 1.01)) * 0.1
            else:
                lobe = dr.square(dr.cos(halfway * number)) * rough
            return (colour + lobe * (0.2 + number / 100)) * cosine

        return shade

    arms = [material(number) for number in range(COUNT)]

    def step():
        dr.enable_grad(colours, roughnesses)
        origin, direction = camera_rays(dr, T, side)
        along = dr.dot(0.5 - origin, direction)
        inside = 0.36 - dr.squared_norm(origin + along * direction - 0.5)
        normal = (origin + (along - dr.sqrt(dr.maximum(inside, 0))) * direction - 0.5) / 0.6
        cell = UInt32(dr.abs(normal.x + 2) * PATCHES) * 7 + UInt32(dr.abs(normal.y + 2) * PATCHES)
        image = dr.select(inside > 0, dr.switch(cell % COUNT, arms, normal, -direction), 0)
        loss = dr.mean(dr.squared_norm(image - target))
        dr.backward(loss)
        numbers = [dr.detach(loss), *[dr.sum(dr.abs(x.grad)) for x in (colours, roughnesses)]]
        dr.eval(numbers)
        dr.clear_grad((colours, roughnesses))
        return [x[0] for x in numbers]

    return step
