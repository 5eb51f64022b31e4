# Qwen3-VL: 2 frames a second from the first frame to the last, in an even count, at sides that are
# multiples of 32. For Qwen2-VL and Qwen2.5-VL, set size_multiple to 28 and the budget to
# 100352 and 602112.
#
#   raypipe run --config qwen_vl
#
# Give a sample or a batch to the model's processor with
#
#   processor(text=prompts, do_resize=False, **raypipe.for_transformers(batch))
manifest: data/videos
output: data/qwen_vl

clip:
  sampler: linspace
  fps: 2
  min_frames: 4
  max_frames: 128    # Qwen allows 768, but then lowers each frame's budget to fit its context.
  frame_count: even
  size_multiple: 32
  min_pixels: 131072    # 128 tokens
  max_pixels: 786432    # 768 tokens
  interpolation: bicubic
  metadata: true
  audio: none
