# Qwen3-VL: 2 frames a second from the first frame to the last, in an even count, at sides that are
# multiples of 32, within the model's budget for a whole video. For Qwen2-VL and Qwen2.5-VL, set
# size_multiple to 28, and replace the budget with min_pixels: 100352 and max_pixels: 602112.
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
  max_frames: 768
  frame_count: even
  size_multiple: 32
  max_total_pixels: 25165824    # 12,288 tokens, each of two frames of 32x32
  interpolation: bicubic
  metadata: true
  audio: none
