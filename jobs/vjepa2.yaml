# V-JEPA 2 at 256, as transformers' VJEPA2VideoProcessor prepares it: the short side scaled to 292,
# the centre 256 cropped, and ImageNet's mean and deviation.
#
#   raypipe run --config vjepa2
#
# `video` is float32 16, 3, 256, 256, which is one entry of the model's `pixel_values_videos`.
manifest: data/videos
output: data/vjepa2

clip:
  sampler: window
  frames: 16
  stride: 4
  position: center
  # windows: 8    # with crops, for an 8x3 evaluation
  # crops: 3
  size: 256
  short_side: 292
  crop_rounding: down
  augment:
    normalize: true
  audio: none
