"""The cases of `images.kl`."""

import math

import torch
from torch.nn import functional

from benchmarks.corpus.cases import below, case, edged, uniform


@case(H=(8192, 2048, 11), W=(8192, 2048, 37), taps=uniform(), numba=True)
def gaussian_blur(img, taps, R, H, W):
    p = edged(img, R)
    across = sum(taps[k] * p[:, k : k + W] for k in range(2 * R + 1))
    return sum(taps[k] * across[k : k + H] for k in range(2 * R + 1))


@case(H=(8190, 2046, 5), W=(8190, 2046, 37), numba=True)
def sobel(img):
    down, across = img[:-2] + 2 * img[1:-1] + img[2:], img[:, :-2] + 2 * img[:, 1:-1] + img[:, 2:]
    return ((down[:, 2:] - down[:, :-2]) ** 2 + (across[2:] - across[:-2]) ** 2).sqrt()


@case(H=(4096, 1024, 5), W=(4096, 1024, 37), numba=True)
def median_filter(img, H, W):
    return edged(img, 1).unfold(0, 3, 1).unfold(1, 3, 1).reshape(H, W, 9).median(2).values


@case(H=(4096, 1024, 5), W=(4096, 1024, 37), img=uniform(), space=0.2, tone=10.0, numba=True)
def bilateral(img, space, tone, R, H, W):
    p, total, weight = edged(img, R), 0, 0
    for u in range(2 * R + 1):
        for v in range(2 * R + 1):
            other = p[u : u + H, v : v + W]
            w = (-((u - R) ** 2 + (v - R) ** 2) * space - (other - img) ** 2 * tone).exp()
            total, weight = total + w * other, weight + w
    return total / weight


@case(H=(4320, 1080, 3), W=(7680, 1920, 37), img=uniform(0.01, 1), flips=1e-6, numba=True)
def to_hsv(img):
    r, g, b = img.unbind(2)
    top = r.maximum(g).maximum(b)
    span = top - r.minimum(g).minimum(b)
    hue = torch.where(top == r, g - b, torch.where(top == g, 2 * span + b - r, 4 * span + r - g))
    return torch.stack((torch.where(span > 0, hue / span / 6 % 1, 0), span / top, top), 2)


@case(H=(8192, 2048, 5), W=(8192, 2048, 37), img=below(256), numba=True)
def integral_image(img):
    return img.cumsum(1).cumsum(0)


@case(H=(8192, 2048, 5), W=(8192, 4096, 37), img=below(200), numba=True)
def equalise(img):
    level = torch.bincount(img.flatten(), minlength=256).cumsum(0) * 255 // img.numel()
    return level.byte()[img.int()]


@case(H=(8192, 2048, 7), W=(8192, 2048, 37), img=below(256), numba=True)
def dilate(img, R, H, W):
    p = functional.pad(img, (R, R, R, R))
    y = img
    for u in range(2 * R + 1):
        for v in range(2 * R + 1):
            y = y.maximum(p[u : u + H, v : v + W])
    return y


# Positions in `f32` are off by a thousandth of a pixel at the far edge.
@case(H=(8192, 2048, 19), W=(8192, 2048, 19), img=uniform(), angle=0.5, slack=20, numba=True)
def rotate(img, angle, H, W):
    c, s = math.cos(angle), math.sin(angle)
    grid = functional.affine_grid(img.new_tensor([[[c, -s, 0], [s, c, 0]]]), (1, 1, H, W), True)
    return functional.grid_sample(img[None, None], grid, align_corners=True)[0, 0]


@case(H=(4000, 1500, 5), W=(6000, 2000, 37), numba=True)
def demosaic(raw, H, W):
    own, across = raw[1:-1, 1:-1], (raw[1:-1, :-2] + raw[1:-1, 2:]) / 2
    down = (raw[:-2, 1:-1] + raw[2:, 1:-1]) / 2
    corners = (raw[:-2, :-2] + raw[:-2, 2:] + raw[2:, :-2] + raw[2:, 2:]) / 4
    i, j = (torch.arange(n, device=raw.device) % 2 == 0 for n in (H, W))
    i = i[:, None]
    red = torch.where(i, own.where(j, across), down.where(j, corners))
    blue = torch.where(i, corners.where(j, down), across.where(j, own))
    return torch.stack((red, own.where(i ^ j, (across + down) / 2), blue), 2)


@case(H=(1024, 256, 2), W=(1024, 256, 3), numba=True)
def block_dct(img, basis, H, W):
    return (basis @ (img.view(-1, 8) @ basis.T).view(H, 8, 8 * W)).view_as(img)


@case(H=(4320, 1080, 3), W=(7680, 3840, 37), top=below(256), under=below(256), numba=True)
def blend(top, under):
    alpha = top[..., 3:].int()
    return ((top[..., :3] * alpha + under * (255 - alpha) + 127) // 255).byte()
