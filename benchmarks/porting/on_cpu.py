"""Plain `@njit` functions, as Numba's users write them. Each writes its last argument."""
# mypy: ignore-errors

import math

from numba import njit

TILE = 16


@njit
def filter_2d(image, w, out):
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            total = 0.0
            for a in range(w.shape[0]):
                for b in range(w.shape[1]):
                    total += image[i + a, j + b] * w[a, b]
            out[i, j] = total


@njit
def filter_1d(x, taps, out):
    for i in range(out.size):
        total = 0.0
        for k in range(len(taps)):
            total += x[i + k] * taps[k]
        out[i] = total


@njit
def distances(a, b, out):
    for i in range(a.shape[0]):
        for j in range(b.shape[0]):
            total = 0.0
            for k in range(a.shape[1]):
                d = a[i, k] - b[j, k]
                total += d * d
            out[i, j] = math.sqrt(total)


@njit
def nearest_centre(points, centres, out):
    for i in range(points.shape[0]):
        best, least = 0, math.inf
        for c in range(centres.shape[0]):
            total = 0.0
            for k in range(points.shape[1]):
                total += (points[i, k] - centres[c, k]) ** 2
            if total < least:
                best, least = c, total
        out[i] = best


@njit
def n_body(places, masses, out):
    n, dimensions = places.shape
    for i in range(n):
        for k in range(dimensions):
            out[i, k] = 0
        for j in range(n):
            squared = 0.01
            for k in range(dimensions):
                squared += (places[j, k] - places[i, k]) ** 2
            pull = masses[j] / (squared * math.sqrt(squared))
            for k in range(dimensions):
                out[i, k] += pull * (places[j, k] - places[i, k])


@njit
def small_products(a, b, out):
    for n in range(a.shape[0]):
        for i in range(a.shape[1]):
            for j in range(b.shape[2]):
                total = 0.0
                for k in range(a.shape[2]):
                    total += a[n, i, k] * b[n, k, j]
                out[n, i, j] = total


@njit
def transform(points, matrix, out):
    for n in range(points.shape[0]):
        for i in range(matrix.shape[0]):
            out[n, i] = 0
            for k in range(matrix.shape[1]):
                out[n, i] += matrix[i, k] * points[n, k]


@njit
def polynomial(x, coefficients, out):
    for i in range(x.size):
        value = 0.0
        for k in range(coefficients.size):
            value = value * x[i] + coefficients[k]
        out[i] = value


@njit
def jacobi(u, out):
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            out[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@njit
def saxpy(a, x, y, out):
    for i in range(x.size):
        out[i] = a * x[i] + y[i]


@njit
def histogram(x, out):
    for i in range(x.size):
        out[min(int(x[i] * out.size), out.size - 1)] += 1


@njit
def tiled_matmul(a, b, out):
    for top in range(0, a.shape[0], TILE):
        for start in range(0, a.shape[1], TILE):
            for i in range(top, min(top + TILE, a.shape[0])):
                for k in range(start, min(start + TILE, a.shape[1])):
                    for j in range(b.shape[1]):
                        out[i, j] += a[i, k] * b[k, j]


@njit
def monte_carlo(draws, out):
    for i in range(out.size):
        state, inside = i + 1, 0
        for _ in range(draws):
            state = state * 48271 % 2147483647
            x = state / 2147483647
            state = state * 48271 % 2147483647
            y = state / 2147483647
            inside += x * x + y * y <= 1
        out[i] = 4 * inside / draws


@njit
def mandelbrot(limit, out):
    height, width = out.shape
    for i in range(height):
        for j in range(width):
            c, z, steps = complex(3 * j / width - 2, 2 * i / height - 1), 0j, 0
            while steps < limit and z.real * z.real + z.imag * z.imag < 4:
                z = z * z + c
                steps += 1
            out[i, j] = steps
