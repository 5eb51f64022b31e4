"""Settings for augmentation. `raypipe.transforms` applies them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raypipe.config.base import (
    MAX_SIDE_PIXELS,
    Count,
    Positive,
    PositiveCount,
    Settings,
    means_none,
)

AUDIO_AUGMENTS = {"time_mask", "frequency_mask", "mask_before_normalize"}
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]


def _means_yes(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "yes", "on")


def _switch(value: Any) -> Any:
    """True stands for a section's defaults, and false for none."""
    return {} if _means_yes(value) else None if means_none(value) else value


def _even_odds(value: Any) -> Any:
    return 0.5 if _means_yes(value) else 0.0 if means_none(value) else value


def _pair(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else (value, value)


class RandomResizedCrop(Settings):
    """As torchvision's: a share of the frame's area, and a width over height."""

    scale: tuple[PositiveShare, PositiveShare] = (0.08, 1.0)
    ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scale[0] > self.scale[1] or self.ratio[0] > self.ratio[1]:
            raise ValueError("scale and ratio are each [lowest, highest]")
        return self


class RandomCrop(Settings):
    short_side: Annotated[tuple[PositiveCount, PositiveCount] | None, BeforeValidator(_pair)] = None
    """Crop as if the short side had been scaled to this, or to a draw from [lowest, highest]."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.short_side and max(self.short_side) > MAX_SIDE_PIXELS:
            raise ValueError(f"short_side is at most {MAX_SIDE_PIXELS}")
        if self.short_side and self.short_side[0] > self.short_side[1]:
            raise ValueError("short_side is N or [lowest, highest]")
        return self


class ColorJitter(Settings):
    """As torchvision's, applied to `probability` of the clips."""

    brightness: Annotated[float, Field(ge=0)] = 0.4
    contrast: Annotated[float, Field(ge=0)] = 0.4
    saturation: Annotated[float, Field(ge=0)] = 0.4
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    probability: Share = 1.0


class Normalize(Settings):
    """(pixels / 255 - mean) / std. The defaults are ImageNet's."""

    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)
    dtype: Literal["float32", "float16"] = "float32"


class Masks(Settings):
    """SpecAugment: `count` bands, each up to `width` frames or bins, are set to 0."""

    width: PositiveCount
    count: Annotated[Count, Field(le=10_000)] = 1


def _width(value: Any) -> Any:
    return value if value is None or isinstance(value, dict | Masks) else {"width": value}


class Augment(Settings):
    """One draw serves all the frames of a clip. See docs/training.md."""

    random_resized_crop: Annotated[RandomResizedCrop | None, BeforeValidator(_switch)] = None
    random_crop: Annotated[RandomCrop | None, BeforeValidator(_switch)] = None
    flip: Annotated[Share, BeforeValidator(_even_odds)] = 0.0
    """The probability of mirroring left to right."""
    color_jitter: Annotated[ColorJitter | None, BeforeValidator(_switch)] = None
    normalize: Annotated[Normalize | None, BeforeValidator(_switch)] = None
    layout: Literal["TCHW", "CTHW", "THWC"] = "TCHW"
    time_mask: Annotated[Masks | None, BeforeValidator(_width)] = None
    frequency_mask: Annotated[Masks | None, BeforeValidator(_width)] = None
    mask_before_normalize: bool = False
    """Mask to the value that 0 has after the features' normalising, as AST and CAV-MAE do."""

    @property
    def crops(self) -> bool:
        return bool(self.random_resized_crop or self.random_crop)

    @property
    def moves_pixels(self) -> bool:
        return self.crops or self.flip > 0

    @property
    def bytes_per_value(self) -> int:
        return {"float32": 4, "float16": 2}[self.normalize.dtype] if self.normalize else 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.random_resized_crop and self.random_crop:
            raise ValueError("choose random_resized_crop or random_crop, not both")
        if self.mask_before_normalize and not (self.time_mask or self.frequency_mask):
            raise ValueError("mask_before_normalize needs time_mask or frequency_mask")
        return self
