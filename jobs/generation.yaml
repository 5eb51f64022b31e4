# Training a video generator such as Wan or HunyuanVideo: 4k+1 frames at 16 fps, scaled and cropped
# to the bucket whose aspect is nearest.
#
#   batches = raypipe.stream(raypipe.Job.from_yaml("generation"), batch_size=4)
#
# Each batch then has one size. Give a pack or the output of `raypipe probe --write` as the
# manifest, and no video need be opened to find its bucket.
manifest: data/videos
output: data/generation

clip:
  sampler: window
  fps: 16
  frames: 49
  frame_count: 4k+1
  pad: error    # A video that is too short fails, as a frozen end would be learnt.
  buckets: [[480, 832], [544, 720], [624, 624], [720, 544], [832, 480]]
  interpolation: bicubic
  # augment: {normalize: {mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}, layout: CTHW}
  audio: none
