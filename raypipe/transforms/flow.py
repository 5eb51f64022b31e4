"""Optical flow from any estimator, with one measure of confidence for all of them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.functional import avg_pool2d, grid_sample, pad

from raypipe import heartbeat
from raypipe.arrays import Array, as_tensor
from raypipe.config.plugins import build

_MULTIPLE, _MIN_SIDE = 8, 128  # what RAFT needs
_PAIRS_AT_ONCE = 4
# Sundaram, Brox and Keutzer's bound on the squared round trip: a share of the motion, and a floor.
_ROUND_TRIP_SHARE, _ROUND_TRIP_FLOOR = 0.01, 0.5
_PHOTOMETRIC_LEVELS = 20


class Dis:
    """OpenCV's Dense Inverse Search, on the CPU."""

    def __init__(self) -> None:
        import cv2

        cv2.setNumThreads(1)
        self._search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)

    def __call__(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        weights = first.new_tensor([0.299, 0.587, 0.114])[:, None, None]
        greys = [
            ((each * weights).sum(dim=1) * 127.5 + 128).to(torch.uint8).cpu().numpy()
            for each in (first, second)
        ]
        flows = [self._search.calc(a, b, None) for a, b in zip(*greys, strict=True)]  # type: ignore[call-overload]
        return torch.from_numpy(np.stack(flows)).permute(0, 3, 1, 2)


class FlowEstimator:
    """Wraps a model from two float32 (N, 3, H, W) in -1..1 to (N, 2, H, W), or a list of them."""

    def __init__(self, setting: str | Callable[..., Any], device: torch.device) -> None:
        self.model = Dis() if isinstance(setting, str) else build(setting)
        self._device = device
        if isinstance(self.model, torch.nn.Module):
            self.model.to(device).eval()

    def __call__(
        self, first: torch.Tensor, second: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Give flow (N, 2, H, W) as (dx, dy) and confidence (N, H, W), from uint8 (N, 3, H, W)."""
        count, _, height, width = first.shape
        flow = torch.empty((count, 2, height, width), device=self._device)
        confidence = torch.empty((count, height, width), device=self._device)
        for start in range(0, count, _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            a, b = (each[part].to(self._device).float() for each in (first, second))
            flow[part] = self._estimate(a, b)
            confidence[part] = flow_confidence(a, b, flow[part], self._estimate(b, a))
        return flow, confidence

    def _estimate(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        heartbeat.beat()
        height, width = first.shape[-2:]
        down, across = (max(_MIN_SIDE - side, -side % _MULTIPLE) for side in (height, width))
        inputs = [
            pad(each / 127.5 - 1, (0, across, 0, down), "replicate") for each in (first, second)
        ]
        with torch.no_grad():
            result = self.model(*inputs)
        flow = torch.as_tensor(result[-1] if isinstance(result, list | tuple) else result)
        if flow.shape != (expected := (len(first), 2, height + down, width + across)):
            raise ValueError(f"a flow model must give shape {expected}, not {tuple(flow.shape)}")
        return flow[..., :height, :width].to(self._device, torch.float32)


def compute_flow(estimate: FlowEstimator, clip: Mapping[str, Array]) -> dict[str, torch.Tensor]:
    """Give `flow` and `flow_confidence`. Both are 0 for a pair that lacks one of its frames."""
    video, valid = as_tensor(clip["video"]), as_tensor(clip["frame_valid"])
    if "next_video" in clip:
        first, second, paired = video, as_tensor(clip["next_video"]), as_tensor(clip["next_valid"])
    else:
        first, second, paired = video[:, :-1], video[:, 1:], valid[:, :-1] & valid[:, 1:]
    arrays = {}
    results = estimate(first[paired], second[paired])
    for name, values in zip(("flow", "flow_confidence"), results, strict=True):
        arrays[name] = values.new_zeros((*paired.shape, *values.shape[1:]))
        arrays[name][paired] = values
    return arrays


def flow_confidence(
    first: torch.Tensor, second: torch.Tensor, forward: torch.Tensor, backward: torch.Tensor
) -> torch.Tensor:
    """float32 (N, H, W) in 0..1, from frames (N, 3, H, W) in levels and flows (N, 2, H, W)."""
    height, width = first.shape[-2:]
    x = (torch.arange(width, device=first.device) + 0.5 + forward[:, 0]) / width
    y = (torch.arange(height, device=first.device)[:, None] + 0.5 + forward[:, 1]) / height
    grid = torch.stack([x, y], dim=-1) * 2 - 1
    both = torch.cat([backward, second], dim=1)
    there = grid_sample(both, grid, padding_mode="border", align_corners=False)
    back, seen = there[:, :2], there[:, 2:]
    allowed = _ROUND_TRIP_SHARE * (forward.square() + back.square()).sum(dim=1) + _ROUND_TRIP_FLOOR
    round_trip = (forward + back).square().sum(dim=1) / allowed
    levels = (seen - first).abs().mean(dim=1, keepdim=True)
    levels = avg_pool2d(levels, 3, 1, 1, count_include_pad=False)[:, 0]
    stays_inside = (grid.abs() <= 1).all(dim=-1)
    confidence = torch.exp(-0.5 * (round_trip + (levels / _PHOTOMETRIC_LEVELS).square()))
    return (confidence * stays_inside).nan_to_num_(0)
