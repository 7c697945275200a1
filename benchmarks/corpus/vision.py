"""The cases of `vision.kl`."""

import torch
from torch.nn import functional

from benchmarks.corpus.cases import below, boxes, case, uniform


@case(B=(32768, 2048, 3), H=(28, 28, 3), W=(28, 28, 19))
def avg_pool(x):
    return functional.avg_pool2d(x, 2)


@case(B=(128, 8, 2), C=(192, 192, 3), H=(56, 56, 5), W=(56, 56, 19))
def depthwise_conv(x, w, bias, C):
    return functional.conv2d(x, w[:, None], bias, padding=1, groups=C).relu_()


@case(B=(8192, 512, 3), H=(64, 64, 3), W=(64, 64, 19))
def upsample_nearest(x):
    return functional.interpolate(x[None], scale_factor=2)[0]


@case(B=(8192, 512, 3), H=(56, 56, 3), W=(56, 56, 19))
def max_pool_bwd(dy, x):
    _, which = functional.max_pool2d(x, 2, return_indices=True)
    return torch.ops.aten.max_pool2d_with_indices_backward(
        dy, x, [2, 2], [2, 2], [0, 0], [1, 1], False, which
    )


@case(C=(256, 256, 3), H=(100, 100, 9), W=(150, 150, 11), R=(4000, 100, 3), box=boxes("H"))
def roi_align(x, box, P, H, W, R, C):
    share = (torch.arange(2 * P, dtype=x.dtype, device=x.device) + 0.5) / (2 * P)
    sx, sy = (box[:, k, None] + share * (box[:, k + 2] - box[:, k])[:, None] for k in (0, 1))
    places = torch.broadcast_tensors(
        sx[:, None] * (2 / (W - 1)) - 1, sy[..., None] * (2 / (H - 1)) - 1
    )
    grid = torch.stack(places, 3).view(1, -1, 2 * P, 2)
    samples = functional.grid_sample(x[None], grid, padding_mode="border", align_corners=True)
    return functional.avg_pool2d(samples, 2).view(C, R, P, P).transpose(0, 1).contiguous()


@case(M=(4096, 512, 5), N=(20000, 10000, 19), a=boxes(100), b=boxes(100))
def box_iou(a, b):
    sides = torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])
    shared = sides[..., 0].clamp(min=0) * sides[..., 1].clamp(min=0)
    first, second = ((each[:, 2] - each[:, 0]) * (each[:, 3] - each[:, 1]) for each in (a, b))
    return shared / (first[:, None] + second - shared)


@case(B=(32, 2, 2), C=(64, 64, 2), H=(128, 128, 3), W=(128, 128, 19))
def pixel_shuffle(x):
    return functional.pixel_shuffle(x, 2)


@case(B=(512, 32, 2), H=(224, 224, 3), W=(224, 224, 37), img=below(256), sigma=uniform(0.2, 0.3))
def to_tensor(img, mu, sigma):
    planes = img.permute(0, 3, 1, 2).contiguous().to(mu.dtype)
    return planes.div_(255).sub_(mu[:, None, None]).div_(sigma[:, None, None])


@case(B=(512, 32, 2), C=3, H=(14, 14, 2), W=(14, 14, 3))
def patchify(x, B, C, H, W, P):
    return x.view(B, C, H, P, W, P).permute(0, 2, 4, 1, 3, 5).reshape(B, H * W, -1)


@case(B=(256, 16, 2), C=(96, 96, 5), S=(3136, 3136, 37))
def channel_norm(x, w, bias):
    c = x - x.mean(1, keepdim=True)
    return c * ((c * c).mean(1, keepdim=True) + 1e-6).rsqrt() * w[:, None] + bias[:, None]


@case(B=(512, 32, 2), C=(672, 672, 3), H=(14, 14, 5), W=(14, 14, 7))
def squeeze_excite(x, w, bias):
    return x * (x.mean((2, 3)) * w + bias).sigmoid()[..., None, None]


@case(B=(64, 8, 2), N=(200_000, 200_000, 37), anchor=boxes(800))
def decode_boxes(anchor, delta):
    size = anchor[:, 2:] - anchor[:, :2]
    centre = anchor[:, :2] + (0.5 + delta[..., :2]) * size
    half = 0.5 * size * delta[..., 2:].clamp(max=4.135).exp()
    return torch.cat((centre - half, centre + half), 2)
