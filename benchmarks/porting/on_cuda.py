"""Plain `@cuda.jit` kernels, as Numba's users write them. Each writes its last argument."""
# mypy: ignore-errors

import math

from numba import cuda, float32
from numba.cuda.random import xoroshiro128p_uniform_float32

TILE = 16


@cuda.jit
def filter_2d(image, w, out):
    j, i = cuda.grid(2)
    if i < out.shape[0] and j < out.shape[1]:
        total = 0.0
        for a in range(w.shape[0]):
            for b in range(w.shape[1]):
                total += image[i + a, j + b] * w[a, b]
        out[i, j] = total


@cuda.jit
def filter_1d(x, taps, out):
    i = cuda.grid(1)
    if i < out.size:
        total = 0.0
        for k in range(len(taps)):
            total += x[i + k] * taps[k]
        out[i] = total


@cuda.jit
def distances(a, b, out):
    j, i = cuda.grid(2)
    if i < a.shape[0] and j < b.shape[0]:
        total = 0.0
        for k in range(a.shape[1]):
            d = a[i, k] - b[j, k]
            total += d * d
        out[i, j] = math.sqrt(total)


@cuda.jit
def nearest_centre(points, centres, out):
    i = cuda.grid(1)
    if i < points.shape[0]:
        best, least = 0, math.inf
        for c in range(centres.shape[0]):
            total = 0.0
            for k in range(points.shape[1]):
                total += (points[i, k] - centres[c, k]) ** 2
            if total < least:
                best, least = c, total
        out[i] = best


@cuda.jit
def n_body(places, masses, out):
    i = cuda.grid(1)
    n, dimensions = places.shape
    if i < n:
        for k in range(dimensions):
            out[i, k] = 0
        for j in range(n):
            squared = 0.01
            for k in range(dimensions):
                squared += (places[j, k] - places[i, k]) ** 2
            pull = masses[j] / (squared * math.sqrt(squared))
            for k in range(dimensions):
                out[i, k] += pull * (places[j, k] - places[i, k])


@cuda.jit
def small_products(a, b, out):
    n = cuda.grid(1)
    if n < a.shape[0]:
        for i in range(a.shape[1]):
            for j in range(b.shape[2]):
                total = 0.0
                for k in range(a.shape[2]):
                    total += a[n, i, k] * b[n, k, j]
                out[n, i, j] = total


@cuda.jit
def transform(points, matrix, out):
    n = cuda.grid(1)
    if n < points.shape[0]:
        for i in range(matrix.shape[0]):
            out[n, i] = 0
            for k in range(matrix.shape[1]):
                out[n, i] += matrix[i, k] * points[n, k]


@cuda.jit
def polynomial(x, coefficients, out):
    i = cuda.grid(1)
    if i < x.size:
        value = 0.0
        for k in range(coefficients.size):
            value = value * x[i] + coefficients[k]
        out[i] = value


@cuda.jit
def jacobi(u, out):
    j, i = cuda.grid(2)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        out[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@cuda.jit
def saxpy(a, x, y, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = a * x[i] + y[i]


@cuda.jit
def histogram(x, out):
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        cuda.atomic.add(out, min(int(x[i] * out.size), out.size - 1), 1)


@cuda.jit
def tiled_matmul(a, b, out):
    left, right = cuda.shared.array((TILE, TILE), float32), cuda.shared.array((TILE, TILE), float32)
    j, i = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for start in range(0, a.shape[1], TILE):
        left[y, x] = a[i, start + x] if i < a.shape[0] and start + x < a.shape[1] else 0
        right[y, x] = b[start + y, j] if j < b.shape[1] and start + y < b.shape[0] else 0
        cuda.syncthreads()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        cuda.syncthreads()
    if i < out.shape[0] and j < out.shape[1]:
        out[i, j] = total


@cuda.jit
def monte_carlo(states, draws, out):
    i = cuda.grid(1)
    if i < out.size:
        inside = 0
        for _ in range(draws):
            x = xoroshiro128p_uniform_float32(states, i)
            y = xoroshiro128p_uniform_float32(states, i)
            inside += x * x + y * y <= 1
        out[i] = 4 * inside / draws


@cuda.jit
def mandelbrot(limit, out):
    j, i = cuda.grid(2)
    height, width = out.shape
    if i < height and j < width:
        c, z, steps = complex(3 * j / width - 2, 2 * i / height - 1), 0j, 0
        while steps < limit and z.real * z.real + z.imag * z.imag < 4:
            z = z * z + c
            steps += 1
        out[i, j] = steps
