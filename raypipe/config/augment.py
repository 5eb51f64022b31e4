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
    """A crop of random area and aspect, as torchvision's `RandomResizedCrop` draws it."""

    scale: tuple[PositiveShare, PositiveShare] = (0.08, 1.0)
    """The lowest and the highest share of the frame's area."""
    ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3)
    """The lowest and the highest width over height."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scale[0] > self.scale[1] or self.ratio[0] > self.ratio[1]:
            raise ValueError("scale and ratio are each [lowest, highest]")
        return self


class RandomCrop(Settings):
    """A crop of `size` at a random place."""

    short_side: Annotated[tuple[PositiveCount, PositiveCount] | None, BeforeValidator(_pair)] = None
    """Crop as if the short side had been scaled to this, or to a draw from `[lowest, highest]`. By
    default the frame just covers `size`.
    """

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.short_side and max(self.short_side) > MAX_SIDE_PIXELS:
            raise ValueError(f"short_side is at most {MAX_SIDE_PIXELS}")
        if self.short_side and self.short_side[0] > self.short_side[1]:
            raise ValueError("short_side is N or [lowest, highest]")
        return self


class ColorJitter(Settings):
    """Random changes of colour, as in torchvision's `ColorJitter`."""

    brightness: Annotated[float, Field(ge=0)] = 0.4
    """The brightness is multiplied by a draw from 1 minus this to 1 plus this."""
    contrast: Annotated[float, Field(ge=0)] = 0.4
    """The contrast is multiplied by a draw from 1 minus this to 1 plus this."""
    saturation: Annotated[float, Field(ge=0)] = 0.4
    """The saturation is multiplied by a draw from 1 minus this to 1 plus this."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The hue turns either way by up to this share of the colour circle, at most 0.5."""
    probability: Share = 1.0
    """The share of the clips whose colours are changed."""


class Normalize(Settings):
    """Turns uint8 frames into `(pixels / 255 - mean) / std`. The defaults are ImageNet's."""

    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """The means of red, green and blue."""
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)
    """The standard deviations of red, green and blue."""
    dtype: Literal["float32", "float16"] = "float32"
    """The result's type: `float32` or `float16`."""


class Masks(Settings):
    """Random bands of the audio features that are set to 0, as in SpecAugment."""

    width: PositiveCount
    """The most frames or bins in one band."""
    count: Annotated[Count, Field(le=10_000)] = 1
    """The number of bands."""


def _width(value: Any) -> Any:
    return value if value is None or isinstance(value, dict | Masks) else {"width": value}


class Augment(Settings):
    """Augmentation, and the form in which frames reach the model. This is a clip's `augment`.

    One draw serves all the frames of a clip. `true` in place of a section takes its defaults.

    Raises:
        ConfigError: A setting is unknown, has a bad value, or contradicts another.

    Example:
        ```python
        from raypipe import Augment, ClipSpec

        augment = Augment(random_resized_crop={"scale": (0.3, 1)}, flip=0.5, normalize=True)
        spec = ClipSpec(augment=augment)
        ```
    """

    random_resized_crop: Annotated[RandomResizedCrop | None, BeforeValidator(_switch)] = None
    """Crop a region of random area and aspect. See docs/settings.md#randomresizedcrop."""
    random_crop: Annotated[RandomCrop | None, BeforeValidator(_switch)] = None
    """Crop `size` at a random place. See docs/settings.md#randomcrop."""
    flip: Annotated[Share, BeforeValidator(_even_odds)] = 0.0
    """The probability of mirroring a clip from left to right."""
    color_jitter: Annotated[ColorJitter | None, BeforeValidator(_switch)] = None
    """Change the colours at random. See docs/settings.md#colorjitter."""
    normalize: Annotated[Normalize | None, BeforeValidator(_switch)] = None
    """Give floats in place of uint8. See docs/settings.md#normalize."""
    layout: Literal["TCHW", "CTHW", "THWC"] = "TCHW"
    """The order of the axes of `video`: `TCHW`, `CTHW` or `THWC`."""
    time_mask: Annotated[Masks | None, BeforeValidator(_width)] = None
    """Mask bands of the audio's time axis. A number is their width. See docs/settings.md#masks."""
    frequency_mask: Annotated[Masks | None, BeforeValidator(_width)] = None
    """Mask bands of the audio's frequency axis. A number is their width. See
    docs/settings.md#masks.
    """
    mask_before_normalize: bool = False
    """Set the masked values to 0 before the audio features are normalised, as AST and CAV-MAE do,
    and not after.
    """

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
