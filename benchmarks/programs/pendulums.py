"""Fits the damping of 256 driven pendulums through 400 unrolled time steps.

A step returns the loss, and the sum of its gradient's magnitudes.
"""

STEPS, TIME_STEP = 400, 0.01


def build(dr, T, scale=1.0):
    Float, count = T.Float, max(4, round(256 * scale))
    start, damping = dr.linspace(Float, -1, 1, count), dr.linspace(Float, 0.1, 0.5, count)
    dr.eval(start, damping)

    def step():
        dr.enable_grad(damping)
        angle, speed = Float(start), dr.zeros(Float, count)
        for number in range(STEPS):
            push = 0.3 if number % 50 < 25 else -0.3
            speed = speed + TIME_STEP * (push - 9.81 * dr.sin(angle) - damping * speed)
            angle = angle + TIME_STEP * speed
        loss = dr.mean(dr.square(angle - 0.2) + 0.1 * dr.square(speed))
        dr.backward(loss)
        numbers = [dr.detach(loss), dr.sum(dr.abs(damping.grad))]
        dr.eval(numbers)
        dr.clear_grad(damping)
        return [x[0] for x in numbers]

    return step
