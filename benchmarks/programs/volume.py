"""Ray marching through textures of density and albedo, with path replay backpropagation.

The first loop renders. The second takes the same samples again, recovers the light that lies
beyond each, and calls `backward` in its body, so that no iteration is stored. A step returns the
loss and the sums of its gradients' magnitudes, for the density and for the albedo.
"""

import numpy as np

from .scene import ball_image, camera_rays, cross_cube, image_side, voxels

SKY = (0.2, 0.3, 0.5)
STRIDE = 2  # In voxels.


def cloud(size):
    """The density and albedo at the centres of size**3 voxels, with channels last."""
    x, y, z = voxels((np.arange(size, dtype=np.float32) + 0.5) / size - 0.5)
    billows = np.sin(19 * x + 2 * np.sin(11 * y)) * np.sin(17 * y) * np.sin(23 * z + 7 * x)
    density = 9 * np.exp(-12 * (x**2 + y**2 + z**2)) * (1 + 0.9 * billows)
    channels = np.broadcast_arrays(0.6 + 0.7 * x, 0.5 + 0.4 * billows, 0.5 - 0.8 * y)
    return density[..., None], np.stack(channels, -1)


def build(dr, T, scale=1.0, size=64):
    Float, Array3f = T.Float, T.Array3f
    side, stride, grids = image_side(224, scale), STRIDE / size, cloud(size)
    parameters = [T.TensorXf(grid) for grid in grids]
    dr.enable_grad(parameters)
    density, albedo = (T.Texture3f(tensor) for tensor in parameters)
    target = Array3f(ball_image(side))

    def rays():
        """The origin, the direction, the first sample, which is jittered, and the end."""
        origin, direction = camera_rays(dr, T, side)
        near, far = cross_cube(dr, origin, direction)
        return origin, direction, near + stride * T.PCG32(side * side).next_float32(), far

    def sample(point):
        """The optical depth of one stride, the share of light that passes, and what it adds."""
        depth = stride * density.eval(point)[0]
        passing = dr.exp(-depth)
        return depth, passing, (1 - passing) * Array3f(albedo.eval(point))

    def render():
        origin, direction, start, far = rays()

        def advance(along, throughput, radiance):
            _, passing, added = sample(origin + along * direction)
            return along + stride, throughput * passing, radiance + throughput * added

        state = start, Float(1), Array3f(0)
        _, throughput, radiance = dr.while_loop(state, lambda along, *_: along < far, advance)
        return radiance + throughput * Array3f(*SKY)

    def replay(image, adjoint):
        origin, direction, start, far = rays()

        def advance(along, throughput, beyond):
            with dr.resume_grad():
                depth, passing, added = sample(origin + along * direction)
                here = throughput * added
                beyond = beyond - dr.detach(here)
                # What lies beyond is in proportion to exp(-depth).
                dr.backward(dr.dot(adjoint, here - depth * beyond))
            return along + stride, throughput * dr.detach(passing), beyond

        dr.while_loop((start, Float(1), Array3f(image)), lambda along, *_: along < far, advance)

    def differentiate():
        dr.clear_grad(parameters)
        with dr.suspend_grad():
            image = render()
            dr.eval(image)
            replay(image, 2 / side**2 * (image - target))
        return dr.mean(dr.squared_norm(image - target)), [dr.grad(x).array for x in parameters]

    def step():
        loss, gradients = differentiate()
        numbers = [loss, *(dr.sum(abs(gradient)) for gradient in gradients)]
        dr.eval(numbers)
        return [number[0] for number in numbers]

    step.side, step.grids, step.rays, step.differentiate = side, grids, rays, differentiate
    return step
