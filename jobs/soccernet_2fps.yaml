# SoccerNet: whole halves at 2 frames a second, in one-minute chunks that spread over all actors.
#
#   raypipe run --config soccernet_2fps
#
# Each chunk is a sample, with `video_key` and `window_index`. Its `timestamps` are on the
# match's clock, as SoccerNet's labels are.
manifest: data/soccernet/**/*_224p.mkv
output: data/soccernet/shards

split_seconds: 60

clip:
  fps: 2
  size: 224x398
  audio: waveform
  count_frames: false    # true makes `frame_indices` certain in Matroska; see docs/long-videos.md

frame_format: jpeg
audio_dtype: float16

# A match that lacks a chunk is of little use.
max_failed: 0
